//! SmolVLM and Idefics3: Llama beside a SigLIP tower, which sees a picture tile by tile and then whole.

use baton_checkpoint::{Error, Fields};
use baton_media::{Filter, Processor, Sizing};

use super::{Family, llama};
use crate::reader::vision::{self, PATCH_SIDE_MAX};
use crate::reader::{HEADS_MAX, LAYERS_MAX, Source, WIDTH_MAX};
use crate::vision::TowerNames;
use crate::{ModelConfig, VisionConfig};

pub(super) const FAMILIES: &[Family] =
    &[Family { model_type: "idefics3", class: "Idefics3ForConditionalGeneration", read }];

const SIDE_MAX: usize = 4096;

const NAMES: TowerNames = TowerNames {
    patches: "model.vision_model.embeddings.patch_embedding",
    takes_video: false,
    positions: "model.vision_model.embeddings.position_embedding",
    layers: "model.vision_model.encoder.layers",
    norms: ["layer_norm1", "layer_norm2"],
    qkv: &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    attention_out: "self_attn.out_proj",
    mlp: ["mlp.fc1", "mlp.fc2"],
    last_norm: "model.vision_model.post_layernorm",
    merger_hidden: None,
    merger_out: "model.connector.modality_projection.proj",
};

fn read(source: Source) -> Result<ModelConfig, Error> {
    let (config, text) = (source.fields, source.text_model()?);
    if let Some(other) = text.fields.text("model_type")?.filter(|&name| name != "llama") {
        return Err(config.error(format!("the text model {other} is not supported here; only llama is")));
    }
    let mut model = llama::read(text)?;
    model.names.body = "model.text_model.";
    model.tied_head = config.flag("tie_word_embeddings", false)?;
    model.vision = vision::read(config, |tower, settings| {
        let side = tower.size("image_size", SIDE_MAX)?.unwrap_or(224);
        let processor = processor(config, tower, settings, side)?;
        Ok(VisionConfig {
            image_token: vision::image_token(config, 128_257, model.vocab)?,
            rope_sections: None,
            layers: tower.size("num_hidden_layers", LAYERS_MAX)?.unwrap_or(12),
            hidden: tower.size("hidden_size", WIDTH_MAX)?.unwrap_or(1152),
            heads: tower.size("num_attention_heads", HEADS_MAX)?.unwrap_or(16),
            mlp_width: tower.size("intermediate_size", WIDTH_MAX)?.unwrap_or(3072),
            gelu: vision::gelu(tower)?,
            norm_eps: tower.positive("layer_norm_eps")?.unwrap_or(1e-6) as f32,
            position_side: side / processor.patch,
            rope_theta: None,
            names: &NAMES,
            processor,
        })
    })?;
    Ok(model)
}

fn processor(config: Fields, tower: Fields, settings: Fields, side: usize) -> Result<Processor, Error> {
    let patch = tower.size("patch_size", PATCH_SIDE_MAX)?.unwrap_or(32);
    let merge = config.size("scale_factor", PATCH_SIDE_MAX)?.unwrap_or(2);
    let tile = vision::edge(settings, "max_image_size", "longest_edge", SIDE_MAX)?.unwrap_or(364);
    if tile != side || !side.is_multiple_of(patch * merge) {
        return Err(settings.error(format!(
            "max_image_size is {tile}, but must be the tower's image_size, {side}, and a multiple of {}",
            patch * merge
        )));
    }
    let longest = vision::edge(settings, "size", "longest_edge", SIDE_MAX)?.unwrap_or(4 * 364);
    let usual = Processor {
        sizing: Sizing::Tiles { longest, side, splits: settings.flag("do_image_splitting", true)? },
        filter: Filter::Lanczos,
        patch,
        merge,
        repeats: 1,
        rescale: 1.0 / 255.0,
        mean: [0.5; 3],
        deviation: [0.5; 3],
    };
    vision::processor(settings, usual)
}
