//! Checks the sizes that a WebP's chunks declare, since its decoder allocates whatever they say.

use crate::PictureError;

type Chunk<'a> = (&'a [u8], &'a [u8]);

/// The file without whatever follows its container, where the decoder would look for one more chunk.
pub(crate) fn container(file: &[u8]) -> Result<&[u8], PictureError> {
    let ((_, data), _) = split(file)?;
    Ok(&file[..8 + data.len()])
}

/// Refuses chunks that are longer than what holds them, and frames of another size than their place.
pub(crate) fn check(container: &[u8], canvas: [usize; 2]) -> Result<(), PictureError> {
    for chunk in chunks(container.get(12..).unwrap_or_default()) {
        let (name, data) = chunk?;
        check_frame((name, data), canvas)?;
        if name != b"ANMF" {
            continue;
        }
        // The decoder sees to it that the place lies within the canvas.
        let (head, inner) = data.split_at_checked(16).ok_or_else(cut_short)?;
        let (place, mut follows_alpha) = ([&head[6..9], &head[9..12]].map(|side| number(side) + 1), false);
        for chunk in chunks(inner) {
            let (name, data) = chunk?;
            // Whatever follows the alpha is decoded as a lossy frame.
            check_frame((if follows_alpha { b"VP8 " } else { name }, data), place)?;
            follows_alpha = name == b"ALPH";
        }
    }
    Ok(())
}

pub(crate) fn is_animated(container: &[u8]) -> bool {
    container.get(12..16) == Some(b"VP8X") && container.get(20).is_some_and(|flags| flags & 2 != 0)
}

fn check_frame((name, data): Chunk, place: [usize; 2]) -> Result<(), PictureError> {
    const SIDE: usize = 0x3fff;
    let bits = |start: usize| data.get(start..start + 4).map(number).ok_or_else(cut_short);
    let [width, height] = match name {
        b"VP8 " => [bits(6)? & SIDE, (bits(6)? >> 16) & SIDE],
        b"VP8L" => [(bits(1)? & SIDE) + 1, ((bits(1)? >> 14) & SIDE) + 1],
        _ => return Ok(()),
    };
    if [width, height] != place {
        return Err(PictureError::Broken(format!("a frame of {width} by {height} pixels does not match its canvas")));
    }
    Ok(())
}

fn chunks(mut rest: &[u8]) -> impl Iterator<Item = Result<Chunk<'_>, PictureError>> {
    std::iter::from_fn(move || {
        let next = (!rest.is_empty()).then(|| split(rest))?;
        rest = next.as_ref().map_or(&[], |&(_, after)| after);
        Some(next.map(|(chunk, _)| chunk))
    })
}

/// The first chunk's name and data, and what follows its padding.
fn split(bytes: &[u8]) -> Result<(Chunk<'_>, &[u8]), PictureError> {
    let (head, rest) = bytes.split_at_checked(8).ok_or_else(cut_short)?;
    let (data, rest) = rest.split_at_checked(number(&head[4..])).ok_or_else(cut_short)?;
    Ok(((&head[..4], data), rest.get(data.len() % 2..).unwrap_or_default()))
}

fn number(little_endian: &[u8]) -> usize {
    little_endian.iter().rfold(0, |high, &byte| (high << 8) | usize::from(byte))
}

fn cut_short() -> PictureError {
    PictureError::Broken("a chunk is cut short".into())
}
