//! FP8 in the e4m3 form: four exponent bits, three of mantissa, no infinities, and NaN where all seven are set.

use baton_weights::e4m3;

const LARGEST: f32 = 448.0;
const NAN: u8 = 0x7f;

/// Below this, codes count steps of 2⁻⁹.
const SMALLEST_NORMAL: f32 = 1.0 / 64.0;
const STEPS_IN_ONE: f32 = 512.0;

/// The difference between float32's exponent bias and e4m3's, in a code's position.
const REBIAS: u32 = (127 - 7) << 3;

/// Keeps the scale of an all-zero run from being zero.
const SMALLEST_PEAK: f32 = 1e-4;

static VALUES: [f32; 256] = {
    let (mut values, mut code) = ([0.0; 256], 0);
    while code < 256 {
        values[code] = e4m3(code as u8);
        code += 1;
    }
    values
};

#[inline]
pub(super) fn decode(code: u8) -> f32 {
    VALUES[usize::from(code)]
}

/// Rounds to the nearest code, and to the even one in a tie. Anything larger than 448 becomes 448.
#[inline]
pub(super) fn encode(value: f32) -> u8 {
    let magnitude = match value.abs() {
        small if small < SMALLEST_NORMAL => (small * STEPS_IN_ONE).round_ties_even() as u8,
        nan if nan.is_nan() => NAN,
        normal => {
            let bits = normal.min(LARGEST).to_bits();
            (((bits + 0x7_ffff + (bits >> 20 & 1)) >> 20) - REBIAS) as u8
        }
    };
    u8::from(value.is_sign_negative()) << 7 | magnitude
}

/// What to divide `values` by so that they fit.
pub(super) fn scale(values: &[f32], power_of_two: bool) -> f32 {
    let scale = values.iter().fold(SMALLEST_PEAK, |peak, value| peak.max(value.abs())) / LARGEST;
    if power_of_two { f32::from_bits((scale.to_bits() + 0x7f_ffff) & 0x7f80_0000) } else { scale }
}

pub(super) fn quantise(values: &[f32], scale: f32, codes: &mut [u8]) {
    codes.iter_mut().zip(values).for_each(|(code, value)| *code = encode(value / scale));
}

pub(super) fn dequantise(codes: &[u8], scale: f32, values: &mut [f32]) {
    values.iter_mut().zip(codes).for_each(|(value, &code)| *value = decode(code) * scale);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_code_has_the_value_that_its_fields_spell_and_encodes_back() {
        for code in 0..=255u8 {
            let (exponent, mantissa) = (i32::from(code >> 3 & 15), f32::from(code & 7) / 8.0);
            let magnitude = if exponent == 0 { mantissa / 64.0 } else { (1.0 + mantissa) * 2f32.powi(exponent - 7) };
            match code & NAN {
                NAN => assert!(decode(code).is_nan()),
                _ => assert_eq!(decode(code), if code < 128 { magnitude } else { -magnitude }),
            }
            assert_eq!(encode(decode(code)), code);
        }
    }

    #[test]
    fn rounding_goes_to_the_nearest_code_and_to_the_even_one_in_a_tie() {
        for code in 0..126 {
            let middle = f32::midpoint(decode(code), decode(code + 1));
            let values = [middle.next_down(), middle, middle.next_up()];
            assert_eq!(values.map(encode), [code, code + code % 2, code + 1]);
            assert_eq!(values.map(|value| encode(-value)), values.map(|value| encode(value) | 128));
        }
    }

    #[test]
    fn large_values_saturate() {
        assert_eq!(
            [464.0, 480.0, f32::INFINITY, -1e30].map(|value| decode(encode(value))),
            [448.0, 448.0, 448.0, -448.0]
        );
    }

    #[test]
    fn scales_have_a_floor_and_round_up_to_a_power_of_two_if_asked() {
        assert_eq!(scale(&[0.0; 4], false), 1e-4 / 448.0);
        assert_eq!([448.0, 449.0, -896.0, 100.0].map(|peak| scale(&[1.0, peak], true)), [1.0, 2.0, 2.0, 0.25]);
    }
}
