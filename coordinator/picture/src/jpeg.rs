//! What the JPEG decoder does not tell: how much memory it will take, and whether the file has all of its picture.
//! The decoder paints what a file lacks grey, and reports no error. The terms are those of ITU-T T.81.

use std::collections::{HashMap, HashSet};
use std::iter;

const SEQUENTIAL_FRAMES: [u8; 2] = [0xc0, 0xc1];
const PROGRESSIVE_FRAME: u8 = 0xc2;
const HUFFMAN_TABLES: u8 = 0xc4;
const END_OF_IMAGE: u8 = 0xd9;
const START_OF_SCAN: u8 = 0xda;
const RESTART_INTERVAL: u8 = 0xdd;
/// A scan may lack one MCU in this many, so that an encoder which drops its last bytes is forgiven.
const MCUS_PER_MISSING_MCU: usize = 100;

struct Segment<'a> {
    marker: u8,
    body: &'a [u8],
    /// The rest of the file. After a scan's header, it starts with the scan's data.
    after: &'a [u8],
}

/// The bytes before the next marker, and those from there on. A restart marker does not count.
fn split_at_marker(bytes: &[u8]) -> (&[u8], &[u8]) {
    let at = bytes.array_windows().position(|pair| matches!(pair, [0xff, 0xc0..=0xcf | 0xd9..=0xfe]));
    bytes.split_at(at.unwrap_or(bytes.len()))
}

/// Up to the end marker, since phones put further pictures and videos after it.
fn segments(mut rest: &[u8]) -> impl Iterator<Item = Segment<'_>> {
    iter::from_fn(move || {
        let (&[_, marker], tail) = split_at_marker(rest).1.split_first_chunk()?;
        let body;
        (body, rest) = match marker {
            END_OF_IMAGE => Default::default(),
            _ => tail.get(2..)?.split_at_checked(number(tail)?.checked_sub(2)?)?,
        };
        Some(Segment { marker, body, after: rest })
    })
}

fn number(bytes: &[u8]) -> Option<usize> {
    Some(u16::from_be_bytes(*bytes.first_chunk()?).into())
}

pub struct Frame<'a> {
    file: &'a [u8],
    is_progressive: bool,
    /// The width and the height.
    size: [usize; 2],
    /// Each component's sampling factors, across and down, by its id.
    sampling: HashMap<u8, [usize; 2]>,
}

impl<'a> Frame<'a> {
    pub fn read(file: &'a [u8]) -> Option<Self> {
        let Segment { marker, body, .. } = segments(file).find(|segment| {
            segment.marker == PROGRESSIVE_FRAME || SEQUENTIAL_FRAMES.contains(&segment.marker)
        })?;
        let factors = |&[id, both, _]: &[u8; 3]| (id, [both >> 4, both & 15].map(usize::from));
        Some(Self {
            file,
            is_progressive: marker == PROGRESSIVE_FRAME,
            sampling: body.get(6..)?.as_chunks().0.iter().map(factors).collect(),
            size: [number(&body[3..])?, number(&body[1..])?],
        })
    }

    /// A picture of several scans has all its coefficients in memory at once. Each block has 64.
    pub fn buffer_bytes(&self) -> u64 {
        let first_scan = segments(self.file).find(|segment| segment.marker == START_OF_SCAN);
        let components = first_scan.and_then(|scan| scan.body.first().copied()).unwrap_or(0);
        let block_bytes = match self.is_progressive {
            true => 64 * size_of::<i16>() + size_of::<u64>(),
            false if usize::from(components) < self.sampling.len() => 64 * size_of::<i32>(),
            false => 0,
        };
        let blocks: usize = self.sampling.values().map(|[across, down]| across * down).sum();
        (self.mcus([1, 1]) * blocks * block_bytes) as u64
    }

    /// Whether the file has its end marker, and each component's first scan its blocks. It computes no pixel.
    pub fn is_whole(&self) -> bool {
        let (mut tables, mut interval, mut scanned) = (HashMap::new(), 0, HashSet::<u8>::new());
        for Segment { marker, mut body, after } in segments(self.file) {
            match marker {
                HUFFMAN_TABLES => {
                    while let Some((&[id, ref counts @ ..], rest)) = body.split_first_chunk::<17>() {
                        let symbols = counts.iter().copied().map(usize::from).sum::<usize>().min(rest.len());
                        tables.insert(id, &body[1..17 + symbols]);
                        body = &rest[symbols..];
                    }
                }
                RESTART_INTERVAL => interval = number(body).unwrap_or(0),
                START_OF_SCAN => {
                    let [_, components @ .., _, _, _] = body else { return false };
                    let (components, known) = (components.as_chunks().0, scanned.len());
                    scanned.extend(
                        components.iter().map(|[id, _]| id).filter(|id| self.sampling.contains_key(id)),
                    );
                    // Motion JPEG leaves its tables out, and then the scan cannot be followed.
                    if scanned.len() > known
                        && let Some(scan) = self.scan(components, &tables)
                        && !scan.is_filled_by(split_at_marker(after).0, interval)
                    {
                        return false;
                    }
                }
                END_OF_IMAGE => return scanned.len() == self.sampling.len(),
                _ => {}
            }
        }
        false
    }

    /// The minimum coded units in a scan of one component with these factors. With several, the factors are 1.
    fn mcus(&self, factors: [usize; 2]) -> usize {
        let along = |axis: usize| {
            let largest = self.sampling.values().map(|own| own[axis]).fold(1, usize::max);
            (self.size[axis] * factors[axis]).div_ceil(8 * largest)
        };
        along(0) * along(1)
    }

    /// `components` are pairs of an id and the numbers of two tables.
    fn scan(&self, components: &[[u8; 2]], tables: &HashMap<u8, &[u8]>) -> Option<Scan> {
        let mut scan = Scan { mcus: self.mcus([1, 1]), components: Vec::new() };
        for [id, numbers] in components.iter().take(4) {
            let (factors, table) = (*self.sampling.get(id)?, |id| tables.get(&id).copied().map(Huffman::new));
            let ac = if self.is_progressive { None } else { Some(table(0x10 | numbers & 15)?) };
            let mut blocks = factors[0] * factors[1];
            if components.len() == 1 {
                (scan.mcus, blocks) = (self.mcus(factors), 1);
            }
            scan.components.push(Component { blocks, dc: table(numbers >> 4)?, ac });
        }
        Some(scan)
    }
}

struct Scan {
    mcus: usize,
    components: Vec<Component>,
}

struct Component {
    /// In each MCU.
    blocks: usize,
    dc: Huffman,
    /// A progressive file's first scan has only each block's mean, its DC coefficient.
    ac: Option<Huffman>,
}

impl Scan {
    /// A restart marker follows every `interval` MCUs, unless that is 0.
    fn is_filled_by(&self, mut data: &[u8], interval: usize) -> bool {
        let (most, mut found) = (if interval == 0 { self.mcus } else { interval }, 0);
        while !data.is_empty() && found < self.mcus {
            let restart = data.array_windows().position(|pair| matches!(pair, [0xff, 0xd0..=0xd7]));
            let (bytes, rest) = data.split_at(restart.unwrap_or(data.len()));
            let mut bits = Bits { bytes, window: 0, count: 0 };
            found += (0..most).map_while(|_| self.skip_mcu(&mut bits)).count();
            data = rest.get(2..).unwrap_or_default();
        }
        found >= self.mcus - self.mcus / MCUS_PER_MISSING_MCU
    }

    fn skip_mcu(&self, bits: &mut Bits) -> Option<()> {
        const SIXTEEN_ZEROS: u8 = 0xf0;
        for Component { blocks, dc, ac } in &self.components {
            for _ in 0..*blocks {
                bits.skip_coefficient(dc)?;
                let mut index = 1;
                while let (Some(ac), ..64) = (ac, index) {
                    // The symbol's high half counts the zeros before the coefficient. No value ends the block.
                    let symbol = bits.skip_coefficient(ac)?;
                    index += if symbol & 15 == 0 && symbol != SIXTEEN_ZEROS { 64 } else { 1 + (symbol >> 4) };
                }
            }
        }
        Some(())
    }
}

/// For each value of the next 16 bits: the length of the code that they start with, and its symbol.
struct Huffman(Vec<(u8, u8)>);

impl Huffman {
    /// `table` has the number of codes of each of the 16 lengths, and then their symbols.
    fn new(table: &[u8]) -> Self {
        let lengths = (1..=16).zip(table).flat_map(|(length, &count)| iter::repeat_n(length, count.into()));
        let entries = |(length, &symbol): (u8, &u8)| iter::repeat_n((length, symbol), 1 << (16 - length));
        Self(lengths.zip(&table[16..]).flat_map(entries).take(1 << 16).collect())
    }
}

struct Bits<'a> {
    bytes: &'a [u8],
    /// Its highest `count` bits come next.
    window: u64,
    count: u8,
}

impl Bits<'_> {
    /// Returns the symbol, whose low half is the length of the value after it. `None` at the end, or at a bad code.
    fn skip_coefficient(&mut self, table: &Huffman) -> Option<u8> {
        while let (..32, &[byte, ref rest @ ..]) = (self.count, self.bytes) {
            self.window |= u64::from(byte) << (56 - self.count);
            self.count += 8;
            // A zero is stuffed after each 0xff, so that it is no marker.
            self.bytes = rest.get(usize::from(byte == 0xff)..).unwrap_or_default();
        }
        let &(length, symbol) = table.0.get((self.window >> 48) as usize)?;
        let used = length + (symbol & 15);
        self.count = self.count.checked_sub(used)?;
        self.window <<= used;
        Some(symbol)
    }
}
