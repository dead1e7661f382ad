//! The vision tower of Qwen3.5 and its successors, and their M-RoPE.

use baton_checkpoint::{Error, Fields};
use baton_media::{Filter, PIXELS_MAX, Processor, Sizing};

use crate::reader::vision::{self, PATCH_SIDE_MAX};
use crate::reader::{HEADS_MAX, LAYERS_MAX, Source, WIDTH_MAX};
use crate::vision::TowerNames;
use crate::{ModelConfig, VisionConfig};

const NAMES: TowerNames = TowerNames {
    patches: "model.visual.patch_embed.proj",
    takes_video: true,
    positions: "model.visual.pos_embed",
    layers: "model.visual.blocks",
    norms: ["norm1", "norm2"],
    qkv: &["attn.qkv"],
    attention_out: "attn.proj",
    mlp: ["mlp.linear_fc1", "mlp.linear_fc2"],
    last_norm: "model.visual.merger.norm",
    merger_hidden: Some("model.visual.merger.linear_fc1"),
    merger_out: "model.visual.merger.linear_fc2",
};

pub(super) fn read(source: Source, model: &ModelConfig) -> Result<Option<VisionConfig>, Error> {
    vision::read(source.fields, |tower, settings| {
        if tower.get("deepstack_visual_indexes").and_then(|list| list.get(0)).is_some() {
            return Err(tower.error("deepstack_visual_indexes is not supported; it must be empty"));
        }
        let theta = tower.nested("rope_parameters")?.map_or(Ok(None), |rope| rope.positive("rope_theta"))?;
        Ok(VisionConfig {
            processor: processor(tower, settings)?,
            image_token: vision::image_token(source.fields, 248_056, model.vocab)?,
            rope_sections: Some(rope_sections(source.text_model()?.fields)?),
            layers: tower.size("depth", LAYERS_MAX)?.unwrap_or(27),
            hidden: tower.size("hidden_size", WIDTH_MAX)?.unwrap_or(1152),
            heads: tower.size("num_heads", HEADS_MAX)?.unwrap_or(16),
            mlp_width: tower.size("intermediate_size", WIDTH_MAX)?.unwrap_or(4304),
            gelu: vision::gelu(tower)?,
            norm_eps: 1e-6,
            position_side: tower.size("num_position_embeddings", WIDTH_MAX)?.unwrap_or(2304).isqrt(),
            rope_theta: Some(theta.unwrap_or(10_000.0) as f32),
            names: &NAMES,
        })
    })
}

fn processor(tower: Fields, settings: Fields) -> Result<Processor, Error> {
    let area = |key, edge, default| {
        let stated = settings.size(key, PIXELS_MAX)?.or(vision::edge(settings, "size", edge, PIXELS_MAX)?);
        Ok::<_, Error>(stated.unwrap_or(default))
    };
    let side = |key, tower_key, default| {
        let side = tower.size(tower_key, PATCH_SIDE_MAX)?.unwrap_or(default);
        match settings.size(key, PATCH_SIDE_MAX)? {
            Some(other) if other != side => Err(settings.error(format!("{key} is {other}, but the tower's is {side}"))),
            _ => Ok(side),
        }
    };
    let usual = Processor {
        sizing: Sizing::Area {
            least: area("min_pixels", "shortest_edge", 56 * 56)?,
            most: area("max_pixels", "longest_edge", 28 * 28 * 1280)?,
        },
        filter: Filter::Bicubic,
        patch: side("patch_size", "patch_size", 16)?,
        merge: side("merge_size", "spatial_merge_size", 2)?,
        repeats: side("temporal_patch_size", "temporal_patch_size", 2)?,
        rescale: 1.0 / 255.0,
        mean: [0.481_454_66, 0.457_827_5, 0.408_210_73],
        deviation: [0.268_629_54, 0.261_302_6, 0.275_777_1],
    };
    vision::processor(settings, usual)
}

fn rope_sections(text: Fields) -> Result<[usize; 2], Error> {
    let rope = text.nested("rope_scaling")?.or(text.nested("rope_parameters")?).unwrap_or(text);
    let sections = rope.parse("mrope_section", "three whole numbers", |it| serde_json::from_value(it.clone()).ok())?;
    let [_, heights, widths]: [u16; 3] = sections.unwrap_or([11, 11, 10]);
    Ok([heights.into(), widths.into()])
}
