//! Resizing that rounds as Pillow's does, in torch's order: across and then down, with whole levels between the two.
//!
//! Processors resize up to three times in a row, so another order or another rounding shows in the result.

use std::f64::consts::PI;

use crate::Pixels;

/// Weights are fixed-point numbers with this many bits of fraction.
const FRACTION_BITS: u32 = 22;
const HALF: i32 = 1 << (FRACTION_BITS - 1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    Lanczos,
    Bilinear,
    Bicubic,
}

impl Filter {
    fn reach(self) -> f64 {
        match self {
            Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    fn weight(self, distance: f64) -> f64 {
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { (PI * x).sin() / (PI * x) };
        match self {
            _ if distance >= self.reach() => 0.0,
            Self::Bilinear => 1.0 - distance,
            Self::Bicubic if distance < 1.0 => (1.5 * distance - 2.5) * distance * distance + 1.0,
            Self::Bicubic => -0.5 * (distance - 1.0) * (distance - 2.0) * (distance - 2.0),
            Self::Lanczos => sinc(distance) * sinc(distance / 3.0),
        }
    }

    /// For each of `to` pixels, the first of the `from` that it is made of, and their weights.
    fn taps(self, from: usize, to: usize) -> Vec<(usize, Vec<i32>)> {
        let step = from as f64 / to as f64;
        let spread = step.max(1.0);
        let of_pixel = |pixel: usize| {
            let (centre, reach) = ((pixel as f64 + 0.5) * step, self.reach() * spread);
            let (first, end) = ((centre - reach + 0.5) as usize, from.min((centre + reach + 0.5) as usize));
            let weights = Vec::from_iter((first..end).map(|at| self.weight((at as f64 + 0.5 - centre).abs() / spread)));
            let scale = f64::from(1 << FRACTION_BITS) / weights.iter().sum::<f64>();
            (first, weights.iter().map(|weight| (weight * scale).round() as i32).collect())
        };
        (0..to).map(of_pixel).collect()
    }
}

fn level(sum: i32) -> u8 {
    (sum >> FRACTION_BITS).clamp(0, 255) as u8
}

impl Pixels {
    pub(crate) fn resized(self, [height, width]: [usize; 2], filter: Filter) -> Self {
        self.with_width(width, filter).with_height(height, filter)
    }

    fn with_width(self, width: usize, filter: Filter) -> Self {
        if width == self.width {
            return self;
        }
        let (taps, mut rgb) = (filter.taps(self.width, width), Vec::with_capacity(3 * width * self.height));
        for row in self.rgb.as_chunks::<3>().0.chunks(self.width) {
            for (first, weights) in &taps {
                let mut sums = [HALF; 3];
                for (pixel, weight) in row[*first..].iter().zip(weights) {
                    sums.iter_mut().zip(pixel).for_each(|(sum, &value)| *sum += weight * i32::from(value));
                }
                rgb.extend(sums.map(level));
            }
        }
        Self { width, height: self.height, rgb }
    }

    fn with_height(self, height: usize, filter: Filter) -> Self {
        if height == self.height {
            return self;
        }
        let (pitch, mut rgb) = (3 * self.width, Vec::with_capacity(3 * self.width * height));
        for (first, weights) in filter.taps(self.height, height) {
            let mut sums = vec![HALF; pitch];
            for (row, weight) in self.rgb[first * pitch..].chunks(pitch).zip(weights) {
                sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += weight * i32::from(value));
            }
            rgb.extend(sums.into_iter().map(level));
        }
        Self { width: self.width, height, rgb }
    }

    pub(crate) fn square(&self, [top, left]: [usize; 2], side: usize) -> Self {
        let rows = self.rgb.chunks(3 * self.width).skip(top).take(side);
        Self { width: side, height: side, rgb: rows.flat_map(|row| &row[3 * left..][..3 * side]).copied().collect() }
    }
}
