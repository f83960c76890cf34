//! Constant tensors. A large one is a view of a mapped file, or a recipe over one, and is not read until it is written.
//!
//! A recipe is an operation that has not run yet: strides, a scale per channel, a cast, rounding or restoring, on a base that may be
//! a recipe itself. [`Tensor::read`] computes any range of its elements, so the writer can run it in chunks on all cores.

mod dtype;
mod editing;
mod element;
mod identity;
mod layout;
mod mapping;
mod quantized;
mod scaled;
mod simd;
mod strided;
mod transpose;

pub use dtype::DType;
pub use element::Element;
pub use layout::row_major_strides;
pub use mapping::{mapped_bytes, release};
pub use quantized::Quantization;
pub use simd::{map_vectorized, vectorized};
pub use strided::Span;

use crate::budget::Charge;
use anyhow::{Result, ensure};
use bytes::Bytes;
use smallvec::SmallVec;
use std::sync::{Arc, OnceLock};
use strided::Strided;

#[cfg(target_endian = "big")]
compile_error!("tf2lite uses little-endian file data in place");

/// Recipes with a result up to this size run at once: keeping them would cost more than running them.
const EAGER_BYTES: usize = 4096;

/// Running a recipe recurses into its base, so a deeper one runs at once.
const MAX_RECIPE_DEPTH: u8 = 32;
/// The runtime counts elements in 32 bits.
pub const MAX_ELEMENTS: usize = i32::MAX as usize;
/// TensorFlow's own limit.
const MAX_RANK: usize = 254;

#[derive(Clone, Debug)]
pub struct Tensor {
    dtype: DType,
    shape: SmallVec<[usize; 4]>,
    content: Arc<Content>,
}

#[derive(Debug)]
struct Content {
    data: Data,
    /// Kept, because every round of the optimizer asks for it.
    hash: OnceLock<u64>,
    /// How many recipes lie on top of each other here.
    depth: u8,
    /// The bytes that it adds to a job: none for a view of a file or of another tensor.
    own_bytes: usize,
    charge: OnceLock<Option<Charge>>,
}

/// A row-major sequence of elements. It does not depend on the tensor's shape, so reshaping is free.
#[derive(Debug)]
enum Data {
    /// Possibly unaligned.
    Stored(Bytes),
    Strings(Vec<Bytes>),
    /// One element, repeated.
    Splat(Bytes),
    /// The first elements, of which the last is repeated to the end.
    Filled(Bytes),
    Strided(Strided),
    Scaled(scaled::Scaled),
    Cast(Tensor),
    Rounded(quantized::Conversion),
    Restored(quantized::Conversion),
}

impl Data {
    /// What a recipe is made from.
    fn base(&self) -> Option<&Tensor> {
        match self {
            Data::Strided(view) => Some(&view.base),
            Data::Rounded(conversion) | Data::Restored(conversion) => Some(&conversion.base),
            Data::Scaled(scaled) => Some(&scaled.base),
            Data::Cast(base) => Some(base),
            Data::Stored(_) | Data::Strings(_) | Data::Splat(_) | Data::Filled(_) => None,
        }
    }

    /// How much of `byte_len` nothing else accounts for.
    fn own_bytes(&self, byte_len: usize) -> usize {
        match self {
            Data::Filled(_) => byte_len,
            Data::Strided(view) => byte_len.saturating_sub(view.base.byte_len()),
            Data::Strings(strings) => size_of_val(&strings[..]),
            _ => 0,
        }
    }
}

pub fn check_rank(rank: usize) -> Result<()> {
    ensure!(
        rank <= MAX_RANK,
        "{rank} axes are past the limit of {MAX_RANK} in a tensor"
    );
    Ok(())
}

/// The number of elements of `shape`, or an error past [`MAX_RANK`] or [`MAX_ELEMENTS`].
pub fn checked_len(shape: &[usize]) -> Result<usize> {
    check_rank(shape.len())?;
    let nonzero = shape
        .iter()
        .fold(1, |len: usize, &extent| len.saturating_mul(extent.max(1)));
    ensure!(
        nonzero <= MAX_ELEMENTS,
        "the shape {shape:?} is past the limit of {MAX_ELEMENTS} elements in a tensor"
    );
    Ok(shape.iter().product())
}

impl Tensor {
    fn new(dtype: DType, shape: &[usize], data: Data) -> Tensor {
        let content = Content {
            depth: data.base().map_or(0, |base| base.content.depth + 1),
            own_bytes: data.own_bytes(shape.iter().product::<usize>() * dtype.size()),
            data,
            hash: OnceLock::new(),
            charge: OnceLock::new(),
        };
        Tensor {
            dtype,
            shape: shape.into(),
            content: Arc::new(content),
        }
    }

    /// Elements that have just been computed.
    fn computed(dtype: DType, shape: &[usize], bytes: Bytes) -> Tensor {
        let own_bytes = bytes.len();
        let mut tensor = Tensor::new(dtype, shape, Data::Stored(bytes));
        Arc::get_mut(&mut tensor.content)
            .expect("it is new")
            .own_bytes = own_bytes;
        tensor
    }

    fn recipe(dtype: DType, shape: &[usize], data: Data) -> Tensor {
        let lazy = Tensor::new(dtype, shape, data);
        if lazy.byte_len() > EAGER_BYTES && lazy.content.depth <= MAX_RECIPE_DEPTH {
            return lazy;
        }
        let result = lazy.materialized();
        if lazy.content.depth > MAX_RECIPE_DEPTH {
            lazy.forget_bases();
        }
        result
    }

    /// Frees what running the recipe has left in the views below it.
    fn forget_bases(&self) {
        for tensor in self.with_bases() {
            if let Data::Strided(view) = &tensor.content.data {
                view.forget_base();
            }
        }
    }

    /// Counts the tensor and what it is made from against the job's budget, for as long as they live.
    pub fn charge(&self) {
        for Tensor { content, .. } in self.with_bases() {
            if content.own_bytes > 0 {
                content
                    .charge
                    .get_or_init(|| Charge::new(content.own_bytes as u64));
            }
        }
    }

    fn with_bases(&self) -> impl Iterator<Item = &Tensor> {
        std::iter::successors(Some(self), |tensor| tensor.content.data.base())
    }

    /// `listed` has fewer elements than `shape`, and its last one fills the rest.
    pub fn filled(listed: &Tensor, shape: &[usize]) -> Tensor {
        Tensor::recipe(listed.dtype, shape, Data::Filled(listed.bytes()))
    }

    /// Wraps little-endian, row-major bytes without copying them.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: Bytes) -> Result<Tensor> {
        ensure!(dtype.size() > 0, "a {dtype} tensor cannot be a constant");
        let needed = checked_len(shape)? * dtype.size();
        ensure!(
            bytes.len() == needed,
            "{dtype}{shape:?} needs {needed} bytes of data, but has {}",
            bytes.len()
        );
        Ok(Tensor::new(dtype, shape, Data::Stored(bytes)))
    }

    pub fn from_strings(shape: &[usize], strings: Vec<Bytes>) -> Tensor {
        assert_eq!(strings.len(), shape.iter().product::<usize>());
        Tensor::new(DType::String, shape, Data::Strings(strings))
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// Zero for strings.
    pub fn byte_len(&self) -> usize {
        self.len() * self.dtype.size()
    }

    /// Empty unless this is a string tensor.
    pub fn strings(&self) -> &[Bytes] {
        match &self.content.data {
            Data::Strings(strings) => strings,
            _ => &[],
        }
    }

    /// The repeated element as a scalar, if the tensor is stored as one.
    pub fn splat_element(&self) -> Option<Tensor> {
        match &self.content.data {
            Data::Splat(element) => {
                Some(Tensor::new(self.dtype, &[], Data::Stored(element.clone())))
            }
            _ => (self.len() == 1).then(|| self.reshaped(&[])),
        }
    }

    /// The elements, if they exist in memory or in a file as they are.
    pub fn stored(&self) -> Option<&Bytes> {
        match &self.content.data {
            Data::Stored(bytes) => Some(bytes),
            _ => None,
        }
    }

    /// All elements, running the recipe if there is one.
    pub fn bytes(&self) -> Bytes {
        self.stored().cloned().unwrap_or_else(|| {
            let mut bytes = vec![0; self.byte_len()];
            self.read(0, &mut bytes);
            bytes.into()
        })
    }

    pub fn materialized(&self) -> Tensor {
        match &self.content.data {
            Data::Stored(_) | Data::Strings(_) => self.clone(),
            _ => Tensor::computed(self.dtype, &self.shape, self.bytes()),
        }
    }

    /// Fills `out` with the elements from index `start` on.
    pub fn read(&self, start: usize, out: &mut [u8]) {
        let size = self.dtype.size();
        match &self.content.data {
            _ if out.is_empty() => {}
            Data::Strings(_) => {}
            Data::Stored(bytes) => out.copy_from_slice(&bytes[start * size..][..out.len()]),
            Data::Splat(element) => repeat_into(out, element),
            Data::Filled(listed) => {
                let ahead = listed.get(start * size..).unwrap_or_default();
                let (head, rest) = out.split_at_mut(ahead.len().min(out.len()));
                head.copy_from_slice(&ahead[..head.len()]);
                repeat_into(rest, &listed[listed.len() - size..]);
            }
            Data::Strided(view) => view.read(start, out),
            Data::Rounded(rounding) => rounding.read_rounded(self.dtype, start, out),
            Data::Restored(restoring) => restoring.read_restored(start, out),
            Data::Scaled(scaled) => scaled.read(start, out),
            Data::Cast(base) => {
                let mut source = vec![0; out.len() / size * base.dtype.size()];
                base.read(start, &mut source);
                element::convert(base.dtype, &source, self.dtype, out);
            }
        }
    }

    pub fn reshaped(&self, shape: &[usize]) -> Tensor {
        assert_eq!(shape.iter().product::<usize>(), self.len());
        Tensor {
            dtype: self.dtype,
            shape: shape.into(),
            content: self.content.clone(),
        }
    }

    /// Converts between fixed-size types as a C cast does, except that floats saturate.
    ///
    /// No number is a string: each becomes the empty one. The op that an invalid model gives those to refuses them.
    pub fn cast(&self, dtype: DType) -> Tensor {
        match self.splat_element() {
            _ if dtype == self.dtype => self.clone(),
            _ if dtype == DType::String => Tensor::zeros(dtype, &self.shape),
            Some(element) if self.len() != 1 => element.cast(dtype).broadcast(&self.shape),
            _ => Tensor::recipe(dtype, &self.shape, Data::Cast(self.clone())),
        }
    }

    /// Joins runs of `run` elements that start at the given flat indices.
    pub fn take(
        &self,
        shape: &[usize],
        run: usize,
        starts: impl IntoIterator<Item = usize>,
    ) -> Tensor {
        Tensor::join(
            std::slice::from_ref(self),
            shape,
            starts.into_iter().map(|start| (0, start, run)),
        )
    }

    /// Joins runs, each given as (index into `sources`, first element, length). The sources share one dtype.
    pub fn join(
        sources: &[Tensor],
        shape: &[usize],
        runs: impl IntoIterator<Item = (usize, usize, usize)>,
    ) -> Tensor {
        let dtype = sources[0].dtype;
        if dtype == DType::String {
            let strings = runs
                .into_iter()
                .flat_map(|(source, start, len)| &sources[source].strings()[start..][..len]);
            return Tensor::from_strings(shape, strings.cloned().collect());
        }
        let mut bytes = vec![0; shape.iter().product::<usize>() * dtype.size()];
        let mut filled = 0;
        for (source, start, len) in runs {
            sources[source].read(start, &mut bytes[filled..][..len * dtype.size()]);
            filled += len * dtype.size();
        }
        Tensor::computed(dtype, shape, bytes.into())
    }
}

fn repeat_into(out: &mut [u8], element: &[u8]) {
    if element.iter().all(|&byte| byte == element[0]) {
        return out.fill(element[0]);
    }
    for slot in out.chunks_exact_mut(element.len()) {
        slot.copy_from_slice(element);
    }
}
