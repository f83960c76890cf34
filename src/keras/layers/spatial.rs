//! The options that layers over images share: where the channels are, and how a window moves.

use crate::compose::windows::AnySliding;
use crate::keras::prelude::*;
use crate::schema::Padding;

impl Call<'_> {
    /// The 2 of `Conv2DTranspose`. An op has as many spatial axes as its input leaves.
    pub fn spatial_rank(&self, b: &Builder, x: Value) -> Result<usize> {
        let rank = b.rank(x)?;
        let in_name = ["1D", "2D", "3D"]
            .iter()
            .position(|part| self.layer.class.contains(part));
        let spatial_rank = in_name.map_or(rank.saturating_sub(2), |position| position + 1);
        ensure!(
            rank == spatial_rank + 2 && spatial_rank > 0,
            "its input must have {} axes, but is {}",
            spatial_rank.max(1) + 2,
            b.ty(x)
        );
        Ok(spatial_rank)
    }

    pub fn has_channels_first(&self) -> Result<bool> {
        match self.text_or("data_format", "channels_last")?.as_str() {
            "channels_last" | "NWC" | "NHWC" | "NDHWC" => Ok(false),
            "channels_first" | "NCW" | "NCHW" | "NCDHW" => Ok(true),
            other => bail!("'{other}' is no data format"),
        }
    }

    /// Runs `work` on `x` with its channels last, and moves them back in the result.
    pub fn with_channels_last(
        &self,
        b: &mut Builder,
        x: Value,
        work: impl FnOnce(&mut Builder, Value) -> Result<Value>,
    ) -> Result<Value> {
        if !self.has_channels_first()? {
            return work(b, x);
        }
        let last = b.rank(x)?.saturating_sub(1);
        ensure!(last >= 1, "its input has no channels");
        let x = b.move_axis(x, 1, last)?;
        let y = work(b, x)?;
        b.move_axis(y, b.rank(y)? - 1, 1)
    }

    /// `size` is the window's, before dilation.
    pub fn sliding(&self, size: &[i64], default_strides: Vec<i64>) -> Result<AnySliding> {
        let rank = size.len();
        let dilations = self
            .steps("dilation_rate", rank)?
            .unwrap_or_else(|| vec![1; rank]);
        let before = |(size, dilation): (&i64, &i64)| [(size - 1) * dilation, 0];
        let (padding, margins) = match self.text_or("padding", "valid")?.to_lowercase().as_str() {
            "valid" => (Padding::Valid, None),
            "same" => (Padding::Same, None),
            "causal" => (
                Padding::Valid,
                Some(size.iter().zip(&dilations).map(before).collect()),
            ),
            other => bail!("'{other}' is no kind of padding"),
        };
        Ok(AnySliding {
            strides: self.steps("strides", rank)?.unwrap_or(default_strides),
            dilations,
            padding,
            margins,
        })
    }

    /// Positive numbers for the spatial axes. TensorFlow's functions may list ones for the batch and the channels too.
    pub fn steps(&self, name: &str, rank: usize) -> Result<Option<Vec<i64>>> {
        let steps = match self.ints(name)?.as_deref() {
            Some([1, 1, spatial @ ..]) if spatial.len() == rank && self.has_channels_first()? => {
                Some(spatial.to_vec())
            }
            Some([1, spatial @ .., 1])
                if spatial.len() == rank && !self.has_channels_first()? =>
            {
                Some(spatial.to_vec())
            }
            _ => self.per_axis(name, rank)?,
        };
        ensure!(
            steps.iter().flatten().all(|&step| step > 0),
            "its '{name}' must be positive"
        );
        Ok(steps)
    }
}
