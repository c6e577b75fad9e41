use std::io::Cursor;

use image::codecs::png::PngEncoder;
use image::{DynamicImage, ImageBuffer, ImageEncoder, ImageFormat, Luma, Rgb, RgbImage, Rgba};

use super::*;

/// It leaves a picture of 8 by 16 pixels as it is.
const SMALL: Sizing = Sizing { token_pixels: 8, least_pixels: 1, most_tokens: 64 };
const FORMATS: [ImageFormat; 4] = [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP, ImageFormat::Gif];

fn file(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    image.into().write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

fn open(bytes: Vec<u8>) -> Result<PictureFile, Error> {
    PictureFile::open(bytes.into(), SMALL).and_then(|file| file.check().map(|()| file))
}

fn pixels(bytes: Vec<u8>) -> Vec<u8> {
    open(bytes).unwrap().pixels().unwrap()
}

fn gradient(width: u32, height: u32) -> RgbImage {
    RgbImage::from_fn(width, height, |x, y| Rgb([(3 * x) as u8, (2 * y) as u8, 200]))
}

#[test]
fn every_format_is_read() {
    for format in FORMATS {
        let (read, original) = (pixels(file(gradient(8, 16), format)), gradient(8, 16).into_raw());
        let largest = read.iter().zip(&original).map(|(a, b)| a.abs_diff(*b)).max().unwrap();
        assert!(
            read.len() == original.len() && largest <= if format == ImageFormat::Jpeg { 6 } else { 0 },
            "{format:?}"
        );
    }
}

#[test]
fn grey_sixteen_bits_and_transparency_become_rgb() {
    let cases: [(DynamicImage, [u8; 3]); 4] = [
        (ImageBuffer::from_pixel(8, 8, Luma([77u8])).into(), [77; 3]),
        (ImageBuffer::from_pixel(8, 8, Luma([77u16 * 257])).into(), [77; 3]),
        (ImageBuffer::from_pixel(8, 8, Rgba([0u8, 0, 0, 0])).into(), [255; 3]),
        (ImageBuffer::from_pixel(8, 8, Rgba([0u16, 65535, 0, 51 * 257])).into(), [204, 255, 204]),
    ];
    for (image, expected) in cases {
        assert_eq!(pixels(file(image, ImageFormat::Png)), expected.repeat(64));
    }
}

#[test]
fn exif_turns_a_picture_upright() {
    // One entry: the orientation is 6, a quarter turn clockwise.
    let exif = b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0";
    let mut bytes = Vec::new();
    let mut encoder = PngEncoder::new(&mut bytes);
    encoder.set_exif_metadata(exif.into()).unwrap();
    image::imageops::rotate270(&gradient(8, 16)).write_with_encoder(encoder).unwrap();
    assert_eq!(open(bytes.clone()).unwrap().grid, Grid { rows: 2, columns: 1 });
    assert_eq!(pixels(bytes), gradient(8, 16).into_raw());
}

#[test]
fn a_file_that_is_cut_short_or_too_large_is_refused() {
    for format in FORMATS {
        let whole = file(gradient(64, 64), format);
        for length in [20, whole.len() / 2, whole.len() * 7 / 8] {
            assert!(
                matches!(open(whole[..length].into()), Err(Error::Damaged(_))),
                "{length} bytes of {format:?}"
            );
        }
    }
    let claiming = |width: u16, height: u16| {
        let mut gif = file(gradient(8, 8), ImageFormat::Gif);
        gif[6..10].copy_from_slice([width.to_le_bytes(), height.to_le_bytes()].as_flattened());
        open(gif).unwrap_err()
    };
    assert_eq!(claiming(60_000, 60_000), Error::TooManyPixels(60_000, 60_000));
    assert_eq!(claiming(8000, 8000), Error::TooLargeDecoded(256_000_000));
    assert_eq!(claiming(8, 1601), Error::TooNarrow(8, 1601));
    assert_eq!(open(vec![0; MOST_FILE_BYTES + 1]).unwrap_err(), Error::TooManyBytes);
    assert_eq!(open(b"<svg/>".into()).unwrap_err(), Error::UnknownFormat);
}

#[test]
fn sizes_are_rounded_to_tokens_within_the_bounds() {
    let grid = |width, height, most_tokens| {
        let Grid { rows, columns } =
            Sizing { token_pixels: 32, least_pixels: 1 << 16, most_tokens }.grid(width, height);
        (columns, rows)
    };
    assert_eq!(grid(1920, 1080, 4096), (60, 34));
    assert_eq!(grid(1040, 1072, 4096), (32, 34));
    assert_eq!(grid(4032, 3024, 4096), (73, 55));
    assert_eq!(grid(30, 10, 4096), (14, 5));
    assert_eq!(grid(4000, 20, 16), (16, 1));
}
