//! From a picture to a tower's input, as a checkpoint's image processor has it. Sizes are a height and then a width.

use crate::{Filter, Header, PictureError, Pixels};

const ASPECT_MAX: usize = 200;
/// Of a picture that is cut into tiles.
const TILED_SIDE_MAX: usize = 4096;

#[derive(Clone, Debug, PartialEq)]
pub struct Processor {
    pub sizing: Sizing,
    pub filter: Filter,
    /// The pixels on a patch's side, and the patches on the side of the square that becomes one token.
    pub patch: usize,
    pub merge: usize,
    /// A tower that also takes videos is given each channel of a patch this many times.
    pub repeats: usize,
    /// A level becomes `(level * rescale - mean) / deviation`.
    pub rescale: f32,
    pub mean: [f32; 3],
    pub deviation: [f32; 3],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sizing {
    /// One frame of about the picture's own shape, with an area between these.
    Area { least: usize, most: usize },
    /// Square frames of `side`, after scaling to `longest`: tiles if it `splits`, and then one of the whole.
    Tiles { longest: usize, side: usize, splits: bool },
}

/// How a picture is divided. The tower takes each frame alone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tiling {
    /// The rows and columns of tiles that come before the whole picture. Both may be 0.
    pub tiles: [usize; 2],
    /// The rows and columns of each frame's tokens.
    pub tokens: [usize; 2],
}

impl Tiling {
    pub fn frames(self) -> usize {
        self.tiles[0] * self.tiles[1] + 1
    }

    pub fn frame_tokens(self) -> usize {
        self.tokens[0] * self.tokens[1]
    }
}

impl Processor {
    /// The values in a patch.
    pub fn patch_len(&self) -> usize {
        3 * self.repeats * self.patch * self.patch
    }

    /// The most tokens of a frame. Rounding up to the least area can pass a `most` that is close to it.
    pub fn frame_tokens_max(&self) -> usize {
        let token_area = (self.patch * self.merge).pow(2);
        match self.sizing {
            Sizing::Area { least, most } => most.max(2 * least) / token_area + ASPECT_MAX,
            Sizing::Tiles { side, .. } => side * side / token_area,
        }
    }

    pub fn tiling(&self, Header { width, height, .. }: Header) -> Result<Tiling, PictureError> {
        let ([_, size], token_side) = (self.sizes([height, width]), self.patch * self.merge);
        let (tiles, frame) = match self.sizing {
            Sizing::Area { .. } if width.max(height) > ASPECT_MAX * width.min(height) => {
                return Err(PictureError::TooNarrow(width, height, ASPECT_MAX));
            }
            Sizing::Area { .. } => ([0, 0], size),
            Sizing::Tiles { side, .. } if size == [side; 2] => ([0, 0], size),
            Sizing::Tiles { side, .. } => (size.map(|pixels| pixels / side), [side; 2]),
        };
        Ok(Tiling { tiles, tokens: frame.map(|pixels| pixels / token_side) })
    }

    /// The two sizes that a picture is given in turn.
    fn sizes(&self, size: [usize; 2]) -> [[usize; 2]; 2] {
        match self.sizing {
            Sizing::Area { least, most } => [within_area(size, self.patch * self.merge, least, most); 2],
            Sizing::Tiles { longest, side, splits } => {
                let scaled = with_longest(size, longest.min(TILED_SIDE_MAX), 2);
                if !splits {
                    return [scaled, [side; 2]];
                }
                [scaled, with_longest(scaled, scaled[0].max(scaled[1]).next_multiple_of(side), side)]
            }
        }
    }

    pub fn frames(&self, picture: Pixels) -> Vec<Pixels> {
        let [first, size] = self.sizes([picture.height, picture.width]);
        let whole = picture.resized(first, self.filter).resized(size, self.filter);
        let Sizing::Tiles { side, .. } = self.sizing else { return vec![whole] };
        let mut frames = Vec::new();
        if size != [side; 2] {
            for top in (0..size[0]).step_by(side) {
                frames.extend((0..size[1]).step_by(side).map(|left| whole.square([top, left], side)));
            }
        }
        frames.push(whole.resized([side; 2], self.filter));
        frames
    }

    /// A row of [`Processor::patch_len`] values for each patch, in the order of [`patch_places`].
    pub fn patches(&self, frame: &Pixels) -> Vec<f32> {
        let (side, pixels) = (self.patch, frame.rgb.as_chunks::<3>().0);
        let mut values = Vec::with_capacity(frame.rgb.len() * self.repeats);
        for [row, column] in patch_places([frame.height / side, frame.width / side], self.merge) {
            for (channel, (mean, deviation)) in self.mean.into_iter().zip(self.deviation).enumerate() {
                let first = values.len();
                for line in pixels.chunks(frame.width).skip(row * side).take(side) {
                    let levels = line[column * side..][..side].iter().map(|pixel| f32::from(pixel[channel]));
                    values.extend(levels.map(|level| (level * self.rescale - mean) / deviation));
                }
                (1..self.repeats).for_each(|_| values.extend_from_within(first..first + side * side));
            }
        }
        values
    }
}

/// The row and column of each patch of a grid. Those that become one token are together.
pub fn patch_places([rows, columns]: [usize; 2], merge: usize) -> impl Iterator<Item = [usize; 2]> {
    (0..rows * columns).map(move |index| {
        let (token, within, across) = (index / (merge * merge), index % (merge * merge), columns / merge);
        [token / across * merge + within / merge, token % across * merge + within % merge]
    })
}

/// The nearest multiples of `unit`, unless their area is out of bounds.
fn within_area(size: [usize; 2], unit: usize, least: usize, most: usize) -> [usize; 2] {
    let (area, units) = ((size[0] * size[1]) as f64, |pixels: f64| pixels / unit as f64);
    let nearest = size.map(|side| units(side as f64).round_ties_even() as usize * unit);
    if nearest[0] * nearest[1] > most {
        let shrink = (area / most as f64).sqrt();
        size.map(|side| (units(side as f64 / shrink) as usize).max(1) * unit)
    } else if nearest[0] * nearest[1] < least {
        let grow = (least as f64 / area).sqrt();
        size.map(|side| units(side as f64 * grow).ceil() as usize * unit)
    } else {
        nearest
    }
}

/// The same shape with this longer side. The other is rounded down to a pixel, and then up to a multiple of `unit`.
fn with_longest([height, width]: [usize; 2], longest: usize, unit: usize) -> [usize; 2] {
    let (aspect, rounded) = (width as f64 / height as f64, |side: f64| (side as usize).next_multiple_of(unit));
    // Tiles need a whole unit, where a picture that is only scaled needs one pixel.
    let least = if unit > 2 { unit } else { 1 };
    if width >= height {
        [rounded(longest as f64 / aspect).max(least), longest]
    } else {
        [longest, rounded(longest as f64 * aspect).max(least)]
    }
}
