//! Reads from a JPEG's segments what its decoder does not tell.

use crate::PictureError;

/// The memory that the decoder keeps beside the pixels: every coefficient, unless one scan has the whole picture.
///
/// It refuses a file that is cut short, which the decoder would fill up with grey.
pub(crate) fn coefficient_bytes(file: &[u8], [width, height]: [usize; 2]) -> Result<usize, PictureError> {
    const PROGRESSIVE: u8 = 0xc2;
    const SCAN: u8 = 0xda;
    const END: [u8; 2] = [0xff, 0xd9];
    let (mut rest, mut frame) = (&file[2..], None);
    let scanned = loop {
        let skipped = match *rest {
            [0xff, SCAN, _, _, count, ..] if rest.windows(2).any(|pair| pair == END) => break usize::from(count),
            [] | [0xff, SCAN, ..] => return Err(PictureError::Broken("it is cut short".into())),
            [0xff, marker @ 0xc0..=0xfe, high, low, ..] => {
                let length = 2 + usize::from(u16::from_be_bytes([high, low]));
                if marker <= PROGRESSIVE {
                    frame = frame.or(rest.get(10..length).map(|components| (marker, components.as_chunks::<3>().0)));
                }
                length
            }
            _ => 1,
        };
        rest = rest.get(skipped..).unwrap_or_default();
    };
    let (marker, components) = frame.ok_or_else(|| PictureError::Broken("it has no frame".into()))?;
    let block_bytes = match marker {
        // With a mask of those that are not zero.
        PROGRESSIVE => size_of::<[i16; 64]>() + size_of::<u64>(),
        _ if scanned != components.len() => size_of::<[i32; 64]>(),
        _ => 0,
    };
    // A unit has some blocks of 8 by 8 for each component.
    let (mut across, mut down, mut blocks) = (1, 1, 0);
    for &[_, sampling, _] in components {
        let (columns, rows) = (usize::from(sampling >> 4), usize::from(sampling & 15));
        (across, down, blocks) = (across.max(columns), down.max(rows), blocks + columns * rows);
    }
    Ok(width.div_ceil(8 * across) * height.div_ceil(8 * down) * blocks * block_bytes)
}
