//! The groups and datasets of an HDF5 file, by path. A dataset that lies in one piece is a view of the file.

use crate::tensor::{DType, Tensor, checked_len};
use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use hdf5_reader::group::Group;
use hdf5_reader::messages::HdfMessage;
use hdf5_reader::messages::layout::DataLayout;
use hdf5_reader::{Attribute, ByteOrder, Dataset, Datatype, Hdf5File, OpenOptions};
use rustc_hash::{FxHashMap, FxHashSet};

pub const MAGIC: &[u8] = b"\x89HDF";
const MOST_PATH_BYTES: usize = 4096;

pub struct Hdf5 {
    bytes: Bytes,
    file: Hdf5File,
    groups: FxHashMap<String, Group>,
    datasets: FxHashMap<String, Dataset>,
}

impl Hdf5 {
    /// The reader gets no means to follow a link or to storage outside the file.
    pub fn open(bytes: Bytes) -> Result<Hdf5> {
        let file = Hdf5File::from_owner(bytes.clone(), OpenOptions::default())?;
        ensure!(
            file.superblock().eof_address <= bytes.len() as u64,
            "it is cut short"
        );
        let mut groups = FxHashMap::default();
        let mut datasets = FxHashMap::default();

        let mut visited = FxHashSet::default();
        let mut pending = vec![(String::new(), file.root_group()?)];
        while let Some((path, group)) = pending.pop() {
            ensure!(
                path.len() <= MOST_PATH_BYTES,
                "a path in it is past the limit of {MOST_PATH_BYTES} bytes"
            );
            crate::budget::check()?;
            if !visited.insert(group.address())
                || matches!(path.as_str(), "optimizer" | "optimizer_weights")
            {
                continue;
            }
            let (inner_groups, own_datasets) = group.members()?;
            pending.extend(
                inner_groups
                    .into_iter()
                    .map(|inner| (joined(&path, inner.name()), inner)),
            );
            datasets.extend(
                own_datasets
                    .into_iter()
                    .map(|own| (joined(&path, own.name()), own)),
            );
            groups.insert(path, group);
        }
        Ok(Hdf5 {
            bytes,
            file,
            groups,
            datasets,
        })
    }

    pub fn has_group(&self, path: &str) -> bool {
        self.groups.contains_key(path)
    }

    /// The strings in an attribute of a group. Keras splits a long one into `name0`, `name1` and so on.
    pub fn strings(&self, group: &str, name: &str) -> Result<Option<Vec<String>>> {
        let Some(group) = self.groups.get(group) else {
            return Ok(None);
        };
        let attributes = group.attributes()?;
        let find = |name: &str| attributes.iter().find(|own| own.name == name);
        if let Some(whole) = find(name) {
            return strings_in(whole).map(Some);
        }
        let parts: Vec<_> = (0..)
            .map_while(|number| find(&format!("{name}{number}")))
            .map(strings_in)
            .collect::<Result<_>>()?;
        Ok((!parts.is_empty()).then(|| parts.concat()))
    }

    pub fn tensor(&self, path: &str) -> Result<Option<Tensor>> {
        let read = |dataset| {
            self.read(dataset)
                .with_context(|| format!("the dataset '{path}'"))
        };
        self.datasets.get(path).map(read).transpose()
    }

    fn read(&self, dataset: &Dataset) -> Result<Tensor> {
        let shape: Vec<_> = dataset
            .shape()
            .iter()
            .map(|&extent| extent as usize)
            .collect();
        let len = checked_len(&shape)?;
        let Some((dtype, order)) = element_type(dataset.dtype())? else {
            crate::budget::admit_constants((len * size_of::<Bytes>()) as u64, 0)?;
            let strings = dataset.read_strings()?;
            ensure!(strings.len() == len, "it does not fit its shape");
            return Ok(Tensor::from_strings(
                &shape,
                strings.into_iter().map(Bytes::from).collect(),
            ));
        };

        let byte_len = len * dtype.size();
        if order == ByteOrder::LittleEndian
            && let Some(start) = self.place_of(dataset)?
        {
            ensure!(
                start.saturating_add(byte_len) <= self.bytes.len(),
                "it lies past the end of the file"
            );
            return Tensor::from_bytes(dtype, &shape, self.bytes.slice(start..start + byte_len));
        }
        crate::budget::admit_constants(byte_len as u64, 0)?;
        let tensor =
            Tensor::from_bytes(dtype, &shape, dataset.read_native_bytes()?.into())?.copied();
        tensor.charge();
        Ok(tensor)
    }

    /// Where the elements start, if they lie in one piece.
    fn place_of(&self, dataset: &Dataset) -> Result<Option<usize>> {
        let superblock = self.file.superblock();
        let header = self.file.get_or_parse_header(dataset.address())?;
        let place = header.messages.iter().find_map(|message| match message {
            HdfMessage::DataLayout(message) => match message.layout {
                DataLayout::Contiguous { address, .. } if address != u64::MAX => {
                    address.checked_add(superblock.base_address)
                }
                _ => None,
            },
            _ => None,
        });
        Ok(place.map(|place| place as usize))
    }
}

/// On Windows, some releases of Keras joined paths with backslashes.
pub fn joined(group: &str, name: &str) -> String {
    let name = name.replace('\\', "/");
    if group.is_empty() {
        name
    } else {
        format!("{group}/{name}")
    }
}

fn strings_in(attribute: &Attribute) -> Result<Vec<String>> {
    // An empty list is stored as one of floats.
    if attribute.shape.contains(&0) {
        return Ok(Vec::new());
    }
    Ok(attribute.read_strings()?)
}

/// `None` for strings.
fn element_type(datatype: &Datatype) -> Result<Option<(DType, ByteOrder)>> {
    let (name, order) = match datatype {
        Datatype::FloatingPoint {
            size, byte_order, ..
        } => (format!("float{}", 8 * u32::from(*size)), *byte_order),
        Datatype::FixedPoint {
            size,
            signed,
            byte_order,
            ..
        } => {
            let sign = if *signed { "" } else { "u" };
            (format!("{sign}int{}", 8 * u32::from(*size)), *byte_order)
        }
        // HDF5 has no type for it.
        Datatype::Opaque { size: 2, .. } => ("bfloat16".into(), ByteOrder::LittleEndian),
        Datatype::String { .. } | Datatype::VarLen { .. } => return Ok(None),
        _ => bail!("its elements are neither numbers nor strings"),
    };
    let dtype = DType::from_name(&name).with_context(|| format!("its elements are {name}"))?;
    Ok(Some((dtype, order)))
}
