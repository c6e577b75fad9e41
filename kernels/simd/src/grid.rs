//! A codebook whose entries are several weights each, in the two forms that the SIMD levels look it up in.

/// The most entries of any grid.
const MOST_ENTRIES: usize = 2048;

#[repr(C, align(64))]
pub(crate) struct Grid {
    /// Each entry as a 16-bit code, with a field for each weight. The low and the high bytes of the codes are tables of
    /// their own, so that byte permutes can look them up.
    pub code_bytes: [[u8; MOST_ENTRIES]; 2],
    /// The weight for each value of a field. The table repeats, so an index may have any bits above its field.
    pub levels: [u8; 64],
    /// Each entry as `entry_words` words, with a byte for each weight.
    pub words: &'static [u32],
    pub entry_words: usize,
}

impl Grid {
    pub const fn new(words: &'static [u32], entry_weights: usize) -> Self {
        let mut grid = Self {
            code_bytes: [[0; MOST_ENTRIES]; 2],
            levels: [0; 64],
            words,
            entry_words: entry_weights / 4,
        };
        assert!(grid.entries().is_power_of_two() && grid.entries() >= 256);
        let (field_values, mut known_levels, mut index) = (1 << grid.field_bits(), 0, 0);
        while index < 4 * words.len() {
            let (weight, mut field) = (words[index / 4].to_le_bytes()[index % 4], 0);
            while field < known_levels && grid.levels[field] != weight {
                field += 1;
            }
            if field == known_levels {
                (grid.levels[field], known_levels) = (weight, field + 1);
            }
            let bit = index % entry_weights * grid.field_bits();
            grid.code_bytes[bit / 8][index / entry_weights] |= (field as u8) << (bit % 8);
            index += 1;
        }
        assert!(known_levels <= field_values);
        index = field_values;
        while index < grid.levels.len() {
            grid.levels[index] = grid.levels[index % field_values];
            index += 1;
        }
        grid
    }

    pub const fn entries(&self) -> usize {
        self.words.len() / self.entry_words
    }

    /// The bits of a code that one weight has.
    pub const fn field_bits(&self) -> usize {
        4 / self.entry_words
    }
}
