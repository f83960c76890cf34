//! One call of a layer, as its row sees it: options and arguments alike by name, and the weights.
//!
//! It notes what the lowering reads, so that an option which was overlooked is an error and not a wrong result.

use super::arg::{Arg, FromArg, Masked};
use super::import::Importer;
use super::layer::{Layer, Version};
use super::network::Arguments;
use super::registry::Row;
use super::weights::holder_of;
use crate::compose::prelude::*;
use std::cell::Cell;

/// What any layer may have, and no lowering needs.
const ALWAYS_IGNORED: &str =
    "name trainable autocast batch_input_shape input_dtype seed training function";
/// What the first parameter is called in Keras and in TensorFlow.
const INPUT_SYNONYMS: &str =
    "x=inputs x=input x=input_tensor x=tensor x=features x=images x=sequences";

struct Entry<'a> {
    name: &'a str,
    value: &'a Arg,
    was_read: Cell<bool>,
}

pub struct Call<'a> {
    pub layer: &'a Layer,
    pub importer: &'a Importer,
    row: &'static Row,
    entries: Vec<Entry<'a>>,
    has_read_further_weights: Cell<bool>,
}

impl<'a> Call<'a> {
    pub fn new(
        importer: &'a Importer,
        layer: &'a Layer,
        row: &'static Row,
        arguments: &'a Arguments,
    ) -> Result<Call<'a>> {
        let parameters = row
            .parameters
            .split(' ')
            .map(|name| name.trim_start_matches('*'));
        ensure!(
            arguments.positional.len() <= parameters.clone().count(),
            "it is called with {} arguments",
            arguments.positional.len()
        );
        let options = match &layer.options {
            Arg::Dict(options) => &options[..],
            _ => &[],
        };

        let synonyms = row
            .synonyms
            .split(' ')
            .chain(INPUT_SYNONYMS.split(' '))
            .filter_map(|pair| pair.split_once('='));
        let own_name = |name: &'a str| {
            synonyms
                .clone()
                .find(|(_, other)| *other == name)
                .map_or(name, |(own, _)| own)
        };
        let named = arguments
            .named
            .iter()
            .chain(options)
            .map(|(name, value)| (own_name(name), value));
        let given = parameters
            .zip(&arguments.positional)
            .chain(named)
            .filter(|(_, value)| !value.is_none());
        let entries = given
            .map(|(name, value)| Entry {
                name,
                value,
                was_read: Cell::new(false),
            })
            .collect();
        Ok(Call {
            layer,
            importer,
            row,
            entries,
            has_read_further_weights: Cell::new(false),
        })
    }

    pub fn version(&self) -> Version {
        self.importer.version
    }

    /// Whether it is a function of TensorFlow's, whose defaults and dtypes are not those of Keras.
    pub fn is_tensorflow(&self) -> bool {
        self.layer.class.starts_with("tf.")
    }

    /// `Arg::None` if it is not given.
    pub fn arg(&self, name: &str) -> &'a Arg {
        // An argument hides an option of the same name.
        let mut namesakes = self.entries.iter().filter(|entry| entry.name == name);
        namesakes.clone().for_each(|entry| entry.was_read.set(true));
        namesakes.next().map_or(&Arg::None, |entry| entry.value)
    }

    pub fn optional<T: FromArg>(&self, name: &str) -> Result<Option<T>> {
        let arg = self.arg(name);
        (!arg.is_none())
            .then(|| T::from_arg(arg))
            .transpose()
            .with_context(|| format!("its '{name}'"))
    }

    pub fn get<T: FromArg>(&self, name: &str) -> Result<T> {
        self.optional(name)?
            .with_context(|| format!("its '{name}' is missing"))
    }

    pub fn get_or<T: FromArg>(&self, name: &str, default: T) -> Result<T> {
        Ok(self.optional(name)?.unwrap_or(default))
    }

    /// An option whose default is false.
    pub fn flag(&self, name: &str) -> Result<bool> {
        self.get_or(name, false)
    }

    pub fn text_or(&self, name: &str, default: &str) -> Result<String> {
        self.get_or(name, default.into())
    }

    /// A size, an axis or a step.
    pub fn int(&self, name: &str) -> Result<i64> {
        self.get::<i32>(name).map(i64::from)
    }

    pub fn int_or(&self, name: &str, default: i32) -> Result<i64> {
        self.get_or(name, default).map(i64::from)
    }

    /// One or several of them.
    pub fn ints(&self, name: &str) -> Result<Option<Vec<i64>>> {
        Ok(self
            .optional::<Vec<i32>>(name)?
            .map(|numbers| numbers.into_iter().map(i64::from).collect()))
    }

    /// An option with an entry for each of `rank` axes, or one for all.
    pub fn per_axis(&self, name: &str, rank: usize) -> Result<Option<Vec<i64>>> {
        match self.ints(name)? {
            Some(one) if one.len() == 1 => Ok(Some(one.repeat(rank))),
            Some(other) if other.len() != rank => bail!("its '{name}' must have {rank} entries"),
            fitting => Ok(fitting),
        }
    }

    /// Axes of `x`, counted from the start and sorted. By default, all.
    pub fn axes(&self, b: &Builder, name: &str, x: Value) -> Result<Vec<i64>> {
        let rank = b.rank(x)?;
        let given = self
            .ints(name)?
            .unwrap_or_else(|| (0..rank as i64).collect());
        let mut axes: Vec<_> = given
            .into_iter()
            .map(|axis| Ok(axis_index(axis, rank)? as i64))
            .collect::<Result<_>>()?;
        axes.sort_unstable();
        axes.dedup();
        Ok(axes)
    }

    /// For a layer on whose result no option has any effect.
    pub fn ignore_options(&self) {
        self.entries
            .iter()
            .for_each(|entry| entry.was_read.set(true));
    }

    /// Refuses a flag that is set.
    pub fn refuse(&self, name: &str) -> Result<()> {
        if self.flag(name)? {
            unsupported!("tf2lite does not implement its option '{name}'");
        }
        Ok(())
    }

    /// The dtype that a layer computes in.
    pub fn float_dtype(&self) -> DType {
        self.layer
            .compute_dtype
            .filter(|dtype| dtype.is_float())
            .unwrap_or(DType::F32)
    }

    /// An argument as a tensor. A layer takes floats in its own dtype.
    pub fn tensor(&self, b: &mut Builder, name: &str) -> Result<Value> {
        self.value_of(b, self.arg(name))
            .with_context(|| format!("its '{name}'"))
    }

    pub fn value_of(&self, b: &mut Builder, arg: &Arg) -> Result<Value> {
        let dtype = arg.dtype(b)?;
        let is_cast = dtype.is_float() && self.layer.compute_dtype.is_some_and(DType::is_float);
        arg.to_value(b, if is_cast { self.float_dtype() } else { dtype })
    }

    /// An argument as a tensor of `dtype`, if it is given.
    pub fn tensor_as(&self, b: &mut Builder, name: &str, dtype: DType) -> Result<Option<Value>> {
        let arg = self.arg(name);
        (!arg.is_none())
            .then(|| arg.to_value(b, dtype))
            .transpose()
            .with_context(|| format!("its '{name}'"))
    }

    /// An argument that holds sizes or indices, which may be computed.
    pub fn int_tensor(&self, b: &mut Builder, name: &str) -> Result<Value> {
        self.tensor_as(b, name, DType::I32)?
            .with_context(|| format!("its '{name}' is missing"))
    }

    pub fn input(&self, b: &mut Builder) -> Result<Value> {
        self.tensor(b, "x")
    }

    /// The first argument, made a float if it is none.
    pub fn float_input(&self, b: &mut Builder) -> Result<Value> {
        let x = self.input(b)?;
        let dtype = b.dtype(x);
        if dtype.is_float() || dtype.is_complex() {
            Ok(x)
        } else {
            b.cast(x, self.float_dtype())
        }
    }

    /// The mask that comes with an argument.
    pub fn mask_of(&self, name: &str) -> Option<Value> {
        Masked::from_arg(self.arg(name).items().first()?).ok()?.mask
    }

    /// The mask that is given as an argument, or else the one that comes with the first.
    pub fn mask(&self, b: &mut Builder) -> Result<Option<Value>> {
        match self.arg("mask").items().first() {
            Some(Arg::Tensor(given)) => b.cast(given.value, DType::Bool).map(Some),
            _ => Ok(self.mask_of("x")),
        }
    }

    /// A weight as the file has it.
    pub fn stored_weight(&self, name: &str) -> Option<&'a Tensor> {
        self.layer
            .weights
            .named
            .iter()
            .find(|(own, _)| *own == name)
            .map(|(_, tensor)| tensor)
    }

    /// Those that follow the named weights of the layer that holds `name`.
    pub fn further_weights(&self, name: &str) -> Vec<&'a Tensor> {
        self.has_read_further_weights.set(true);
        let further = self.layer.weights.further.iter();
        further
            .filter(|(holder, _)| *holder == holder_of(name))
            .map(|(_, tensor)| tensor)
            .collect()
    }

    pub fn optional_weight(
        &self,
        b: &mut Builder,
        name: &str,
        dtype: DType,
    ) -> Result<Option<Value>> {
        let Some(tensor) = self.stored_weight(name) else {
            return Ok(None);
        };
        ensure!(
            tensor.dtype().is_float(),
            "its {name} is of {}, and not a float",
            tensor.dtype()
        );
        Ok(Some(b.constant(tensor.cast(dtype))))
    }

    /// A weight in the dtype that the layer computes in.
    pub fn weight(&self, b: &mut Builder, name: &str) -> Result<Value> {
        self.optional_weight(b, name, self.float_dtype())?
            .with_context(|| format!("the file lacks its {name}"))
    }

    /// Adds a weight to `x`, if the layer has it.
    pub fn add_weight(&self, b: &mut Builder, x: Value, name: &str) -> Result<Value> {
        match self.optional_weight(b, name, b.dtype(x))? {
            Some(weight) => b.add(x, weight),
            None => Ok(x),
        }
    }

    /// Fails unless an axis of a weight is as long as an option says.
    pub fn check_size(
        &self,
        b: &mut Builder,
        option: &str,
        weight: Value,
        axis: i64,
    ) -> Result<()> {
        let size = self.int(option)?;
        let extent = b.dim(weight, axis)?;
        ensure!(
            b.fact(extent).int() == Some(size),
            "its '{option}' is {size}, but its weights are {}",
            b.ty(weight)
        );
        Ok(())
    }

    /// Fails if the lowering has left something unread that may change the result.
    pub fn check_all_read(&self) -> Result<()> {
        let ignored = ALWAYS_IGNORED.split(' ').chain(self.row.ignored.split(' '));
        for entry in self.entries.iter().filter(|entry| !entry.was_read.get()) {
            // A layer's dtype is its policy. Keras itself drops a mask that a layer cannot use.
            let is_policy = entry.name == "dtype"
                && (self.layer.compute_dtype.is_some()
                    || self.is_tensorflow()
                    || matches!(entry.value, Arg::Dict(_)));
            let is_passed_mask = entry.name == "mask" && self.layer.compute_dtype.is_some();
            if !is_policy && !is_passed_mask && !ignored.clone().any(|name| name == entry.name) {
                unsupported!(
                    "tf2lite does not implement its option '{}'\nexport a SavedModel, and convert that",
                    entry.name
                );
            }
        }
        let unused = self.layer.weights.further.len();
        ensure!(
            unused == 0 || self.has_read_further_weights.get(),
            "the file has {unused} more weights for it than it needs"
        );
        Ok(())
    }
}
