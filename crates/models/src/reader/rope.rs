//! Rope frequencies.
//!
//! Arithmetic follows transformers' float32 steps in order, because an error in a frequency grows with the position.
//! Powers and logarithms are taken in float64 and then rounded, so the last bit of a machine's libm does not reach
//! the config digest.

use std::f64::consts::TAU;

use baton_checkpoint::{Error, Fields, fields};
use baton_kernels::Rope;

use super::{Defaults, POSITIONS_MAX, Reader};

impl Reader<'_> {
    /// A rope that turns neighbours and is not scaled, whatever the settings say.
    pub(super) fn unscaled_rope(&self, size: usize) -> Result<Rope, Error> {
        let empty = serde_json::Map::new();
        let frequencies = Scaling::read(self.fields, &empty, self.defaults, size, self.limit)?.unscaled().collect();
        Ok(Rope { frequencies, amplitude: 1.0, interleaved: true })
    }

    /// The rope of a head that has `size` values to turn, and the gain by which MLA scales whole queries and keys.
    pub(super) fn rope(&mut self, size: usize, interleaved: bool) -> Result<(Rope, f64), Error> {
        self.rope_with_base(None, size, interleaved)
    }

    /// Likewise, with a base other than `rope_theta`.
    pub(super) fn rope_with_base(
        &mut self,
        theta: Option<f64>,
        size: usize,
        interleaved: bool,
    ) -> Result<(Rope, f64), Error> {
        let empty = serde_json::Map::new();
        let mut scaling = Scaling::read(self.fields, &empty, self.defaults, size, self.limit)?;
        scaling.theta = theta.unwrap_or(scaling.theta);
        let (frequencies, amplitude) = match scaling.kind {
            "default" => (scaling.unscaled().collect(), 1.0),
            "linear" => scaling.linear()?,
            "yarn" | "deepseek_yarn" => {
                // Qwen's users add YaRN to a config and leave its max_position_embeddings as it was.
                let stretched = (scaling.stretch()? * scaling.original_len as f64) as usize;
                self.limit = self.limit.max(stretched.min(POSITIONS_MAX));
                scaling.yarn()?
            }
            "llama3" => scaling.llama3()?,
            "longrope" => {
                // Cached keys cannot be turned again when a sequence grows, so one list serves every position.
                let (short, long) = (scaling.factors("short_factor")?, scaling.factors("long_factor")?);
                if short != long {
                    self.default_len = self.default_len.min(scaling.original_len);
                }
                let is_long = self.asked_len.is_some_and(|len| len > scaling.original_len);
                scaling.longrope(if is_long { &long } else { &short })?
            }
            other => {
                return Err(self.fields.error(format!(
                    "the rope type {other} is not supported; Baton has default, linear, yarn, llama3 and longrope"
                )));
            }
        };
        let rope = Rope { frequencies, amplitude: amplitude as f32, interleaved };
        let angles = rope.frequencies.iter().map(|frequency| frequency * self.limit as f32);
        if !angles.chain([rope.amplitude]).all(f32::is_finite) {
            return Err(self.fields.error("the rope settings give values that overflow float32"));
        }
        Ok((rope, scaling.mla_gain()?))
    }
}

/// Frequencies and their amplitude.
type Scaled = (Vec<f32>, f64);

struct Scaling<'a> {
    settings: Fields<'a>,
    kind: &'a str,
    theta: f64,
    /// How many values of a head are rotated.
    size: usize,
    /// The length that the model had before it was stretched.
    original_len: usize,
    limit: usize,
}

impl<'a> Scaling<'a> {
    fn read(
        config: Fields<'a>,
        empty: &'a serde_json::Map<String, serde_json::Value>,
        defaults: Defaults,
        size: usize,
        limit: usize,
    ) -> Result<Self, Error> {
        let parameters = config.nested("rope_parameters")?;
        let settings = config.nested("rope_scaling")?.or(parameters).unwrap_or(Fields { object: empty, ..config });
        if settings.object.values().any(serde_json::Value::is_object) {
            return Err(config.error("rope settings that differ between layer types are not supported"));
        }
        let number = |key| {
            let holder = [settings, config].into_iter().chain(parameters).find(|holder| holder.get(key).is_some());
            holder.unwrap_or(config).positive(key)
        };
        let part = number("partial_rotary_factor")?.or(defaults.rotary_part).unwrap_or(1.0);
        if part != 1.0 && defaults.rotary_part.is_none() {
            return Err(
                config.error(format!("partial_rotary_factor {part} is not supported in this family; it must be 1"))
            );
        }
        let (whole, size) = (size, (size as f64 * part) as usize);
        if !(2..=whole).contains(&size) || !size.is_multiple_of(2) {
            return Err(
                config.error(format!("partial_rotary_factor {part} must leave whole pairs of a head's {whole} values"))
            );
        }
        let theta = number("rope_theta")?.unwrap_or(defaults.rope_theta);
        if theta <= 1.0 {
            return Err(config.error(format!("rope_theta is {theta}, but must be above 1")));
        }
        let kind = match settings.text("rope_type")?.or(settings.text("type")?) {
            Some(kind) => kind,
            None if settings.get("factor").is_some() => return Err(config.error("rope has a factor but no rope_type")),
            None => "default",
        };
        let original = |holder: Fields| holder.size("original_max_position_embeddings", POSITIONS_MAX);
        let original_len = original(config)?.or(original(settings)?).unwrap_or(limit);
        Ok(Self { settings, kind, theta, size, original_len, limit })
    }

    /// The positions that each pair takes to turn by one radian, before scaling.
    fn periods(&self) -> impl Iterator<Item = f32> {
        let exponents = (0..self.size).step_by(2).map(|index| index as f32 / self.size as f32);
        exponents.map(|exponent| f64::from(self.theta as f32).powf(exponent.into()) as f32)
    }

    fn unscaled(&self) -> impl Iterator<Item = f32> {
        self.periods().map(f32::recip)
    }

    fn required(&self, key: &str) -> Result<f64, Error> {
        self.settings.positive(key)?.ok_or_else(|| self.missing(key))
    }

    fn missing(&self, key: &str) -> Error {
        self.settings.error(format!("the rope type {} needs {key}", self.kind))
    }

    /// A setting for which 0 means that it is not set.
    fn nonzero(&self, key: &str) -> Result<Option<f64>, Error> {
        Ok(self.settings.magnitude(key)?.filter(|&value| value != 0.0))
    }

    fn stretch(&self) -> Result<f64, Error> {
        Ok(self.settings.positive("factor")?.unwrap_or(self.limit as f64 / self.original_len as f64))
    }

    /// YaRN's correction of magnitudes.
    fn mscale(&self, weight: f64) -> Result<f64, Error> {
        Ok(0.1 * weight * self.stretch()?.max(1.0).ln() + 1.0)
    }

    /// MLA corrects its unrotated values too, by scaling whole queries and keys by this.
    fn mla_gain(&self) -> Result<f64, Error> {
        let weight = self.nonzero("mscale_all_dim")?.filter(|_| self.kind != "default");
        weight.map_or(Ok(1.0), |weight| self.mscale(weight))
    }

    fn linear(&self) -> Result<Scaled, Error> {
        let factor = self.required("factor")? as f32;
        Ok((self.unscaled().map(|frequency| frequency / factor).collect(), 1.0))
    }

    fn yarn(&self) -> Result<Scaled, Error> {
        let (fast, slow) = (self.nonzero("beta_fast")?.unwrap_or(32.0), self.nonzero("beta_slow")?.unwrap_or(1.0));
        if fast < slow {
            return Err(self.settings.error(format!("beta_fast {fast} is less than beta_slow {slow}")));
        }
        // The pair that makes this many turns within the original length.
        let pair =
            |turns: f64| self.size as f64 * (self.original_len as f64 / (turns * TAU)).ln() / (2.0 * self.theta.ln());
        let (mut low, mut high) = (pair(fast), pair(slow));
        if self.settings.flag("truncate", true)? {
            (low, high) = (low.floor(), high.ceil());
        }
        (low, high) = (low.max(0.0), high.min((self.size - 1) as f64));
        let span = if low == high { 0.001 } else { (high - low) as f32 };
        let factor = self.stretch()? as f32;
        let frequencies = self.periods().enumerate().map(|(pair, period)| {
            let kept = 1.0 - ((pair as f32 - low as f32) / span).clamp(0.0, 1.0);
            (factor * period).recip() * (1.0 - kept) + period.recip() * kept
        });
        let stated = self.settings.positive("attention_factor")?;
        let amplitude = match (stated, self.nonzero("mscale")?, self.nonzero("mscale_all_dim")?) {
            (Some(stated), ..) => stated,
            (None, Some(rotated), Some(all)) => self.mscale(rotated)? / self.mscale(all)?,
            (None, ..) => self.mscale(1.0)?,
        };
        Ok((frequencies.collect(), amplitude))
    }

    fn llama3(&self) -> Result<Scaled, Error> {
        let factor = self.required("factor")? as f32;
        let (low, high) = (self.required("low_freq_factor")?, self.required("high_freq_factor")?);
        if high < low {
            return Err(self.settings.error(format!("high_freq_factor {high} is less than low_freq_factor {low}")));
        }
        let frequencies = self.unscaled().map(|frequency| {
            let turns = (frequency.recip() * TAU as f32).recip() * self.original_len as f32;
            let kept = ((turns - low as f32) / (high - low) as f32).clamp(0.0, 1.0);
            (1.0 - kept) * frequency / factor + kept * frequency
        });
        Ok((frequencies.collect(), 1.0))
    }

    fn factors(&self, key: &str) -> Result<Vec<f64>, Error> {
        let pairs = self.size / 2;
        let factors = self.settings.parse(key, &format!("a list of {pairs} positive numbers"), |value| {
            value.as_array().filter(|list| list.len() == pairs)?.iter().map(fields::positive).collect()
        });
        factors?.ok_or_else(|| self.missing(key))
    }

    fn longrope(&self, factors: &[f64]) -> Result<Scaled, Error> {
        let frequencies = self.periods().zip(factors).map(|(period, &factor)| (factor as f32 * period).recip());
        let derived = (1.0 + self.stretch()?.max(1.0).ln() / (self.original_len as f64).ln()).sqrt();
        Ok((frequencies.collect(), self.settings.positive("attention_factor")?.unwrap_or(derived)))
    }
}
