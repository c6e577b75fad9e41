//! What `image`'s JPEG decoder does not tell: how much memory it will take, and whether the file is damaged.

use std::iter;

use zune_jpeg::JpegDecoder;
use zune_jpeg::errors::DecodeErrors;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::options::DecoderOptions;

// The markers of ITU-T T.81.
const SEQUENTIAL_FRAMES: [u8; 2] = [0xc0, 0xc1];
const PROGRESSIVE_FRAME: u8 = 0xc2;
const START_OF_SCAN: u8 = 0xda;

/// Decodes a file strictly, where `image` would paint what it lacks grey. Only the headers may have stray bytes, as some
/// cameras' do.
pub fn check(file: &[u8]) -> Result<(), DecodeErrors> {
    let options = DecoderOptions::default().set_max_width(usize::MAX).set_max_height(usize::MAX);
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(file), options.set_strict_mode(false));
    decoder.decode_headers()?;
    decoder.set_options(options.set_strict_mode(true));
    decoder.decode().map(drop)
}

/// Each segment's marker and body.
fn segments(mut rest: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    iter::from_fn(move || {
        let at = rest.array_windows().position(|pair| matches!(pair, [0xff, 0xc0..=0xcf | 0xda..=0xfe]))?;
        let (&[_, marker, high, low], after) = rest[at..].split_first_chunk()?;
        let body;
        (body, rest) = after.split_at_checked(u16::from_be_bytes([high, low]).checked_sub(2)?.into())?;
        Some((marker, body))
    })
}

/// What the decoder takes beside its result. A picture of several scans has all its coefficients in memory at once.
pub fn buffer_bytes(file: &[u8], pixels: u64) -> Option<u64> {
    let (marker, frame) = segments(file)
        .find(|(marker, _)| *marker == PROGRESSIVE_FRAME || SEQUENTIAL_FRAMES.contains(marker))?;
    let components = frame.get(6..)?.as_chunks().0;
    let in_first_scan = *segments(file).find(|&(marker, _)| marker == START_OF_SCAN)?.1.first()?;
    let block_bytes = match marker {
        PROGRESSIVE_FRAME => 64 * size_of::<i16>() + size_of::<u64>(),
        _ if usize::from(in_first_scan) < components.len() => 64 * size_of::<i32>(),
        _ => 0,
    };
    // The component with the largest sampling factors has a coefficient for each pixel.
    let samples = components.iter().map(|&[_, factors, _]| u64::from(factors >> 4) * u64::from(factors & 15));
    (pixels * samples.clone().sum::<u64>() * block_bytes as u64).checked_div(64 * samples.max()?)
}
