//! Maps an annotated function to a kernel of the app's own: `cargo run --example custom_op`
//!
//! The sample SegNet's unpooling is annotated `addons:MaxUnpooling2D`. This app's kernel has another name, and takes
//! the strides as two bytes.

use tf2lite::{CustomOp, CustomOpRule, Options, Source};

fn main() -> Result<(), tf2lite::Error> {
    let unpool = CustomOpRule::for_composite("addons:MaxUnpooling2D", |call| {
        let strides = call.ints("strides")?;
        let outputs = call
            .outputs()
            .ok_or("the types of its results are unknown")?;

        let mut options = Vec::new();
        for stride in strides {
            options.push(u8::try_from(stride).map_err(|_| "a stride does not fit a byte")?);
        }
        Ok(CustomOp::new("AcmeUnpool", outputs.to_vec(), options))
    });

    let mut options = Options::default();
    options.custom_op_rules.push(unpool);

    let model = Source::open("models/segnet")?.convert(&options)?;
    for op in &model.report().custom_ops {
        println!("the app must register {}", op.name);
    }
    Ok(())
}
