use std::io::Cursor;

use image::{DynamicImage, ImageBuffer, ImageFormat, Luma, Rgb, RgbImage, Rgba};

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

fn riff_chunk(name: &[u8], body: &[u8]) -> Vec<u8> {
    [name, &(body.len() as u32).to_le_bytes(), body, &[0][..body.len() % 2]].concat()
}

/// A WebP file of 8 by 16 pixels in the extended format, whose `flags` say which chunks it has.
fn webp(flags: u8, chunks: &[&[u8]]) -> Vec<u8> {
    let head = riff_chunk(b"VP8X", &[flags, 0, 0, 0, 7, 0, 0, 15, 0, 0]);
    riff_chunk(b"RIFF", &[b"WEBP", &head[..], &chunks.concat()].concat())
}

/// A lossy WebP frame. Zeros are valid data.
fn lossy_frame(width: u16, height: u16) -> Vec<u8> {
    let head = [0x10, 0x20, 0, 0x9d, 0x01, 0x2a];
    riff_chunk(b"VP8 ", &[&head[..], &width.to_le_bytes(), &height.to_le_bytes(), &[0; 1024]].concat())
}

fn png_chunk(name: &[u8], body: &[u8]) -> Vec<u8> {
    let shift = |crc: u32, _| (crc >> 1) ^ (0xedb8_8320 * (crc & 1));
    let crc = name.iter().chain(body).fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift));
    [&(body.len() as u32).to_be_bytes(), name, body, &(!crc).to_be_bytes()].concat()
}

fn position(bytes: &[u8], wanted: &[u8]) -> usize {
    bytes.windows(wanted.len()).position(|window| window == wanted).unwrap()
}

/// The signature and the chunk with the size.
const PNG_HEAD_BYTES: usize = 33;

#[test]
fn exif_turns_a_picture_upright() {
    // One entry: the orientation is 6, a quarter turn clockwise.
    let exif = b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0";
    let (prefixed, upright) = ([b"Exif\0\0", &exif[..]].concat(), gradient(16, 8));
    let [png, jpeg, lossless, _] = FORMATS.map(|format| file(image::imageops::rotate270(&upright), format));
    let in_png = |at: usize| [&png[..at], &png_chunk(b"eXIf", exif), &png[at..]].concat();
    let in_webp = |exif: &[u8]| webp(0x08, &[&lossless[12..], &riff_chunk(b"EXIF", exif)]);
    let mut claiming_4_gib = in_webp(exif);
    let length = position(&claiming_4_gib, b"EXIF") + 4;
    claiming_4_gib[length..length + 4].copy_from_slice(&0xffff_fff0u32.to_le_bytes());
    let files =
        [in_png(PNG_HEAD_BYTES), in_png(png.len() - 12), in_webp(exif), in_webp(&prefixed), claiming_4_gib];
    for (index, bytes) in files.into_iter().enumerate() {
        assert_eq!(pixels(bytes), *upright.as_raw(), "file {index}");
    }
    let jpeg = [&jpeg[..2], &[0xff, 0xe1, 0, 2 + prefixed.len() as u8], &prefixed, &jpeg[2..]].concat();
    assert_eq!(open(jpeg).unwrap().grid, Grid { rows: 1, columns: 2 });
}

#[test]
fn a_file_that_panics_its_decoder_is_damaged() {
    let animation = |frame_height| {
        let place = [0, 0, 0, 0, 0, 0, 7, 0, 0, 15, 0, 0, 0, 0, 0, 0];
        let frame =
            [&place[..], &riff_chunk(b"ALPH", &[0; 1 + 8 * 16]), &lossy_frame(8, frame_height)].concat();
        open(webp(0x12, &[&riff_chunk(b"ANIM", &[0; 6]), &riff_chunk(b"ANMF", &frame)]))
    };
    assert_eq!(animation(32).unwrap_err(), Error::Damaged("its parts do not fit together".into()));
    assert!(!expects_panics());
    animation(16).unwrap();
}

/// A JPEG file with another frame header: its marker, its size, and the sampling factors of each component.
fn reframed(jpeg: &[u8], marker: u8, [width, height]: [u16; 2], sampling: &[u8]) -> Vec<u8> {
    let (at, count) = (position(jpeg, &[0xff, 0xc0]), sampling.len() as u8);
    let components = Vec::from_iter((1..).zip(sampling).flat_map(|(id, &factors)| [id, factors, 0]));
    let size = [height.to_be_bytes(), width.to_be_bytes()].concat();
    [&jpeg[..at], &[0xff, marker, 0, 8 + 3 * count, 8], &size, &[count], &components, &jpeg[at + 19..]]
        .concat()
}

#[test]
fn a_jpeg_file_must_have_the_data_for_its_blocks() {
    let noise =
        RgbImage::from_fn(72, 40, |x, y| Rgb([x * y * 37, x * x * 11, y * 91].map(|value| value as u8)));
    let whole = file(noise, ImageFormat::Jpeg);
    let (scan, length, end) = (position(&whole, &[0xff, 0xda]), whole.len(), &[0xff, 0xd9][..]);
    let (data, middle) = (scan + 14, (scan + length) / 2);
    // Its 45 MCUs again and again, with restart markers between them, make a picture of three times the height.
    let repeated = |times: u8| {
        let again = (1..times).flat_map(|index| [&[0xff, 0xcf + index], &whole[data..length - 2]].concat());
        let interval = [0xff, 0xdd, 0, 4, 0, 45];
        let bytes =
            [&whole[..scan], &interval, &whole[scan..length - 2], &Vec::from_iter(again), end].concat();
        reframed(&bytes, 0xc0, [72, 120], &[0x11; 3])
    };
    let stray_bytes = [&whole[..scan], &[0; 9], &whole[scan..]].concat();
    for bytes in [repeated(3), stray_bytes, [&whole[..], &whole[..middle]].concat()] {
        open(bytes).unwrap();
    }
    let damaged = [
        [&whole[..middle], end].concat(),
        [&whole[..middle], &whole[middle + 500..]].concat(),
        [&whole[..data], end].concat(),
        repeated(2),
        reframed(&whole, 0xc0, [8192, 8192], &[0x11; 3]),
        reframed(&whole, 0xc2, [4096, 4096], &[0x11; 3]),
        whole[..length - 2].into(),
    ];
    for (index, bytes) in damaged.into_iter().enumerate() {
        assert!(matches!(open(bytes), Err(Error::Damaged(_))), "file {index}");
    }
}

#[test]
fn the_header_tells_whether_the_decoders_buffers_fit() {
    let refusal = |bytes: Vec<u8>| PictureFile::open(bytes.into(), SMALL).err();
    let (jpeg, too_large) = (file(gradient(8, 8), ImageFormat::Jpeg), Some(Error::TooLargeToDecode));
    assert_eq!(refusal(reframed(&jpeg, 0xc0, [8192, 8192], &[0x11; 3])), None);
    assert_eq!(refusal(reframed(&jpeg, 0xc2, [8192, 6144], &[0x11; 3])), None);
    assert_eq!(refusal(reframed(&jpeg, 0xc2, [8192, 8192], &[0x22, 0x11, 0x11])), None);
    assert_eq!(refusal(reframed(&jpeg, 0xc2, [8192, 8192], &[0x11; 3])), too_large);
    // Its scan has three of the four components, so another must follow.
    assert_eq!(refusal(reframed(&jpeg, 0xc0, [8192, 6144], &[0x11; 4])), too_large);
    assert_eq!(
        refusal(webp(0, &[&lossy_frame(16_383, 16_383), &riff_chunk(b"ALPH", &[0; 40_000])])),
        too_large
    );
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
    assert_eq!(claiming(0, 0), Error::Damaged("it has no pixels".into()));
    let mut gif = file(gradient(8, 8), ImageFormat::Gif);
    let frame_size = position(&gif, b",\0\0\0\0\x08\0\x08\0") + 5;
    gif[frame_size..frame_size + 4].fill(0xff);
    assert_eq!(open(gif).unwrap_err(), Error::TooLargeToDecode);
    let (png, side) = (file(gradient(8, 8), ImageFormat::Png), u32::MAX / 2);
    let head = png_chunk(b"IHDR", &[&side.to_be_bytes(), &side.to_be_bytes(), &png[24..29]].concat());
    let huge = [&png[..8], &head, &png[PNG_HEAD_BYTES..]].concat();
    assert_eq!(open(huge).unwrap_err(), Error::TooManyPixels(side, side));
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
