//! What is read from the chunks of PNG and WebP files directly. Their decoders allocate whatever a length claims, and
//! miss EXIF data that is not in its usual place.

use std::iter;

/// A name and a body. One that claims more than the file has ends with the file.
type Chunk<'a> = (&'a [u8], &'a [u8]);

/// After the file's signature.
const FIRST_PNG_CHUNK: usize = 8;
const FIRST_WEBP_CHUNK: usize = 12;

/// Chunks with a head of 8 bytes. `read_head` gives the name, the body's length, and the bytes that follow the body.
fn chunks(
    bytes: &[u8],
    start: usize,
    read_head: impl Fn(&[[u8; 4]]) -> (&[u8], u32, u32),
) -> impl Iterator<Item = Chunk<'_>> {
    let mut rest = bytes.get(start..).unwrap_or_default();
    iter::from_fn(move || {
        let (head, tail) = rest.split_at_checked(8)?;
        let (name, length, trailer) = read_head(head.as_chunks().0);
        rest = tail.get(length as usize + trailer as usize..).unwrap_or_default();
        Some((name, tail.get(..length as usize).unwrap_or(tail)))
    })
}

fn of_png(file: &[u8]) -> impl Iterator<Item = Chunk<'_>> {
    chunks(file, FIRST_PNG_CHUNK, |head| (&head[1], u32::from_be_bytes(head[0]), 4))
}

fn of_webp(bytes: &[u8], start: usize) -> impl Iterator<Item = Chunk<'_>> {
    chunks(bytes, start, |head| (&head[0], u32::from_le_bytes(head[1]), u32::from(head[1][0] % 2)))
}

fn find<'a>(mut chunks: impl Iterator<Item = Chunk<'a>>, wanted: &[u8]) -> Option<&'a [u8]> {
    chunks.find(|(name, _)| *name == wanted).map(|(_, body)| body)
}

pub fn png_size(file: &[u8]) -> Option<(u32, u32)> {
    let &[width, height, ..] = find(of_png(file), b"IHDR")?.as_chunks().0 else { return None };
    Some((u32::from_be_bytes(width), u32::from_be_bytes(height)))
}

pub fn png_exif(file: &[u8]) -> Option<&[u8]> {
    find(of_png(file), b"eXIf")
}

pub fn webp_exif(file: &[u8]) -> Option<&[u8]> {
    find(of_webp(file, FIRST_WEBP_CHUNK), b"EXIF")
}

/// What the decoder takes beside its result, for a picture of this many pixels.
pub fn webp_buffer_bytes(file: &[u8], pixels: u64) -> u64 {
    const FIRST_CHUNK_OF_A_FRAME: usize = 16;
    const LOSSY_START_CODE: [u8; 3] = [0x9d, 0x01, 0x2a];
    let bytes_of = |(name, body): Chunk| match (name, body.get(3..10)) {
        (b"VP8L", _) => 5 * pixels,
        (b"ALPH" | b"ANMF", _) => 6 * pixels,
        // A lossy frame is decoded at the size that it claims itself, whatever the picture's.
        (_, Some(head)) if head.starts_with(&LOSSY_START_CODE) => {
            let sides = head[3..].as_chunks().0.iter();
            2 * sides.map(|&side| u64::from(u16::from_le_bytes(side) & 0x3fff)).product::<u64>()
        }
        _ => 0,
    };
    let all = || of_webp(file, FIRST_WEBP_CHUNK);
    let first_frame = of_webp(find(all(), b"ANMF").unwrap_or_default(), FIRST_CHUNK_OF_A_FRAME);
    // Of the chunks of one name, the decoder reads the first.
    let firsts =
        [b"VP8 ", b"VP8L", b"ALPH", b"ANMF"].map(|name| find(all(), name).map(|body| (&name[..], body)));
    firsts.into_iter().flatten().chain(first_frame.take(2)).map(bytes_of).sum()
}
