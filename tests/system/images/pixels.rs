//! A tower is given the pixels that transformers would give it.

use std::fs;

use baton_checkpoint::Spec;
use baton_media::{Processor, Sizing};
use baton_models::Pretrained;

use super::{picture, recorded, with_tower};

const LEVELS_OFF_MAX: u8 = 2;

pub(super) fn assert_levels(model: &str, file: &str) {
    let checkpoint = Pretrained::open(&Spec { model: model.into(), revision: None, max_model_len: None }).unwrap();
    let stated = checkpoint.config().vision.clone().unwrap().processor;
    let mut processor = Processor { rescale: 1.0, mean: [0.0; 3], deviation: [1.0; 3], ..stated };
    // transformers keeps each tile whole, channel by channel.
    if let Sizing::Tiles { side, .. } = processor.sizing {
        (processor.patch, processor.merge) = (side, 1);
    }
    let mut worst = Vec::new();
    for (name, expected) in recorded(file).as_object().unwrap() {
        let frames = processor.frames(baton_media::decode(&fs::read(picture(name)).unwrap()).unwrap());
        let levels = Vec::from_iter(frames.iter().map(|frame| processor.patches(frame))).concat();
        assert_eq!(levels.len(), expected["count"], "{name}");
        let (stride, hex) = (expected["stride"].as_u64().unwrap() as usize, expected["hex"].as_str().unwrap());
        let off =
            |at: usize| (levels[at * stride] as u8).abs_diff(u8::from_str_radix(&hex[2 * at..][..2], 16).unwrap());
        worst.push((name.clone(), (0..hex.len() / 2).map(off).max().unwrap()));
    }
    println!("levels off: {worst:?}");
    assert!(worst.iter().all(|&(_, off)| off <= LEVELS_OFF_MAX), "{worst:?}");
}

#[test]
fn turned_grey_paletted_and_transparent_pictures_have_transformers_levels() {
    assert_levels(with_tower("qwen3_5").folder.to_str().unwrap(), "qwen_levels.json");
}
