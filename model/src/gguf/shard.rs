//! One GGUF file: its header parsed and checked, its data left on disk.

use std::collections::BTreeMap;
use std::sync::Arc;

use terrace_format::{Shape, TensorType};

use super::cursor::Cursor;
use super::file::ModelFile;
use super::value::{FromValue, Value};
use super::{DEFAULT_ALIGNMENT, MAGIC};
use crate::Problem;

const MAX_KEYS: u64 = 1 << 16;
const MAX_TENSORS: u64 = 1 << 18;
/// A header's length shows only as it is parsed, so this much is read first, and more as needed.
const FIRST_READ_BYTES: u64 = 1 << 20;
/// A limit far above real headers: the largest vocabularies take about 12 MiB.
const MAX_HEADER_BYTES: u64 = 512 << 20;
const MAX_DIMS: u32 = 4;
/// Bounds sizes and offsets so that no sum of them overflows.
const MAX_SIZE: u64 = 1 << 48;

/// An entry of the tensor directory. Its type may be one that no kernel supports.
#[derive(Debug)]
pub(super) struct Entry {
    /// The dimensions, outermost first.
    pub dims: Vec<usize>,
    pub type_id: u32,
    /// The tensor's offset from the start of the data section.
    pub offset_bytes: usize,
}

#[derive(Debug)]
pub(super) struct Shard {
    pub file: Arc<ModelFile>,
    header: Vec<u8>,
    pub data_start: usize,
    pub entries: BTreeMap<String, Entry>,
    /// Where each key's value starts.
    values: BTreeMap<String, usize>,
}

impl Shard {
    pub(super) fn read(file: Arc<ModelFile>) -> Result<Self, Problem> {
        let mut shard = Self {
            file,
            header: Vec::new(),
            data_start: 0,
            entries: BTreeMap::new(),
            values: BTreeMap::new(),
        };
        let (mut wanted_bytes, actual_bytes) = (FIRST_READ_BYTES, shard.file.bytes());
        loop {
            let known_bytes = shard.header.len();
            shard.header.resize(wanted_bytes.min(actual_bytes) as usize, 0);
            shard.file.read(known_bytes as u64, &mut shard.header[known_bytes..])?;
            wanted_bytes = match shard.parse_header() {
                Ok(()) => return shard.place_data().map(|()| shard),
                Err(Problem::TruncatedHeader { expected_bytes, .. }) if expected_bytes > actual_bytes => {
                    return Err(Problem::TruncatedHeader { expected_bytes, actual_bytes });
                }
                Err(Problem::TruncatedHeader { expected_bytes: count, .. }) if count > MAX_HEADER_BYTES => {
                    return Err(Problem::AbsurdCount { what: "bytes", count, limit: MAX_HEADER_BYTES });
                }
                Err(Problem::TruncatedHeader { expected_bytes, .. }) => {
                    (4 * expected_bytes).min(MAX_HEADER_BYTES)
                }
                Err(problem) => return Err(problem),
            };
        }
    }

    fn parse_header(&mut self) -> Result<(), Problem> {
        let mut cursor = Cursor::new(&self.header, 0);
        if !self.header.starts_with(MAGIC) {
            return Err(Problem::NotGguf(self.header.iter().copied().take(MAGIC.len()).collect()));
        }
        cursor.take(MAGIC.len())?;
        let version = cursor.u32()?;
        if !(2..=3).contains(&version) {
            return Err(Problem::Version(version));
        }
        let tensors = cursor.count("tensors", MAX_TENSORS)?;
        let keys = cursor.count("metadata keys", MAX_KEYS)?;
        self.values = read_named(&mut cursor, keys, |cursor| {
            let start = cursor.position();
            Value::read(cursor).map(|_| start)
        })?;
        self.entries = read_named(&mut cursor, tensors, Entry::read)?;
        self.data_start = cursor.position();
        self.header.truncate(self.data_start);
        self.header.shrink_to_fit();
        Ok(())
    }

    pub(super) fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>, Problem> {
        let Some(&position) = self.values.get(key) else { return Ok(None) };
        match T::from_value(Value::read(&mut Cursor::new(&self.header, position))?) {
            None => Err(Problem::WrongValue { key: key.to_owned(), expected: T::expected() }),
            value => Ok(value),
        }
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    /// Each key, and its value as the file has it.
    pub(super) fn encoded_values(&self) -> impl Iterator<Item = (String, Vec<u8>)> {
        self.values.iter().map(|(key, &start)| {
            let mut cursor = Cursor::new(&self.header, start);
            Value::read(&mut cursor).expect("opening the file read every value");
            (key.clone(), self.header[start..cursor.position()].to_vec())
        })
    }

    /// Aligns the data section, and checks that the tensors are aligned, do not overlap, and lie within the file.
    fn place_data(&mut self) -> Result<(), Problem> {
        let alignment =
            self.get::<u32>("general.alignment")?.map_or(DEFAULT_ALIGNMENT, |bytes| bytes as usize);
        if !alignment.is_power_of_two() {
            return Err(Problem::Damaged(format!("the alignment {alignment} is not a power of two")));
        }
        self.data_start = self.data_start.next_multiple_of(alignment);

        let mut in_order: Vec<_> = self.entries.iter().collect();
        in_order.sort_by_key(|(_, entry)| entry.offset_bytes);
        let mut end = 0;
        for (name, entry) in &in_order {
            if entry.offset_bytes < end || !entry.offset_bytes.is_multiple_of(alignment) {
                return Err(Problem::Damaged(format!("tensor {name:?} is misaligned or overlaps another")));
            }
            end = entry.offset_bytes + entry.bytes(name)?;
        }
        let (expected_bytes, actual_bytes) = ((self.data_start + end) as u64, self.file.bytes());
        if expected_bytes > actual_bytes && !in_order.is_empty() {
            return Err(Problem::Truncated { expected_bytes, actual_bytes });
        }
        Ok(())
    }
}

/// Reads `count` named items. Memory grows with the items really read, never with the count that the header claims.
fn read_named<T>(
    cursor: &mut Cursor,
    count: usize,
    read: impl Fn(&mut Cursor) -> Result<T, Problem>,
) -> Result<BTreeMap<String, T>, Problem> {
    let mut items = BTreeMap::new();
    for _ in 0..count {
        let name = cursor.name()?;
        if items.contains_key(&name) {
            return Err(Problem::Damaged(format!("{name:?} appears twice")));
        }
        items.insert(name, read(cursor)?);
    }
    Ok(items)
}

impl Entry {
    fn read(cursor: &mut Cursor) -> Result<Self, Problem> {
        let rank = cursor.u32()?;
        if !(1..=MAX_DIMS).contains(&rank) {
            let (count, limit) = (rank.into(), MAX_DIMS.into());
            return Err(Problem::AbsurdCount { what: "dimensions in a tensor", count, limit });
        }
        let (mut dims, mut values) = (Vec::new(), 1);
        for _ in 0..rank {
            let size = cursor.count("values along a tensor's dimension", MAX_SIZE / values)?;
            values *= size.max(1) as u64;
            dims.insert(0, size);
        }
        Ok(Self {
            dims,
            type_id: cursor.u32()?,
            offset_bytes: cursor.count("bytes before a tensor", MAX_SIZE)?,
        })
    }

    /// Rows over all outer dimensions, and a row's length.
    pub(super) fn rows_and_cols(&self) -> (usize, usize) {
        let (&cols, outer) = self.dims.split_last().expect("the rank is at least 1");
        (outer.iter().product(), cols)
    }

    /// The tensor's size, or zero for an unknown type. Such a tensor is refused only when it is asked for, so that an
    /// unknown architecture, the more useful error, is reported first.
    fn bytes(&self, name: &str) -> Result<usize, Problem> {
        let Some(ty) = TensorType::from_id(self.type_id) else { return Ok(0) };
        let (rows, cols) = self.rows_and_cols();
        if !cols.is_multiple_of(ty.block_values()) {
            return Err(Problem::Damaged(format!(
                "tensor {name:?} has rows of {cols} values, which {ty} cannot hold"
            )));
        }
        Ok(Shape { ty, rows, cols }.bytes())
    }
}
