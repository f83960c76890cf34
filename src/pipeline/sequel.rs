//! The passes behind the quantizer, as far as it has to foresee them.

use super::platform::floats_after_quantizing;
use crate::ir::Module;
use crate::kernels::Platform;
use crate::quantize::{Sequel, Settings};
use crate::{conform, tflite};
use anyhow::Result;

pub struct Rest<'a> {
    pub platform: &'a Platform,
    pub settings: &'a Settings,
    pub is_sparse: bool,
}

impl Sequel for Rest<'_> {
    fn restrict(&self, module: &mut Module) {
        let floats = floats_after_quantizing(self.settings);
        conform::restrict(module, self.platform, floats, &mut Vec::new());
    }

    fn file_size(&self, module: &Module) -> Result<u64> {
        let mut module = module.clone();
        self.restrict(&mut module);
        if self.is_sparse {
            tflite::mark_sparse(&mut module);
        }
        Ok(tflite::write(&module)?.len())
    }
}
