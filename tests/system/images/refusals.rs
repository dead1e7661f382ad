//! A picture that cannot be used is a 400 that names it. No worker is needed for that.

use std::fs;
use std::io::Write;
use std::time::Instant;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use flate2::write::ZlibEncoder;
use flate2::{Compress, Compression, Crc, FlushCompress};
use serde_json::{Value, json};

use super::{CHAT, asking_about, by_url, image, picture, request, with_tower};
use crate::harness::{Mesh, Model};

fn part_of(file: &[u8]) -> Value {
    by_url(&format!("data:image/png;base64,{}", STANDARD.encode(file)))
}

/// A PNG of one bit a pixel, with this compressed stream of rows.
fn png([width, height]: [u32; 2], rows: &[u8]) -> Vec<u8> {
    let mut file = b"\x89PNG\r\n\x1a\n".to_vec();
    let header = [&width.to_be_bytes()[..], &height.to_be_bytes(), &[1, 0, 0, 0, 0]].concat();
    for (kind, data) in [(b"IHDR", &header[..]), (b"IDAT", rows), (b"IEND", &[])] {
        let (chunk, mut crc) = ([kind, data].concat(), Crc::new());
        crc.update(&chunk);
        file.extend([&(data.len() as u32).to_be_bytes()[..], &chunk, &crc.sum().to_be_bytes()].concat());
    }
    file
}

fn black([width, height]: [u32; 2]) -> Vec<u8> {
    let mut rows = ZlibEncoder::new(Vec::new(), Compression::fast());
    rows.write_all(&vec![0; (1 + width.div_ceil(8) as usize) * height as usize]).unwrap();
    png([width, height], &rows.finish().unwrap())
}

/// A whole and valid picture of 32,768 pixels square. One block of rows is compressed, and repeated.
fn gigapixel() -> Vec<u8> {
    const SIDE: usize = 1 << 15;
    let (rows, mut block) = (vec![0; 128 * (1 + SIDE / 8)], Vec::with_capacity(1 << 16));
    Compress::new(Compression::best(), false).compress_vec(&rows, &mut block, FlushCompress::Full).unwrap();
    let adler = (((SIDE * (1 + SIDE / 8)) % 65_521) << 16 | 1) as u32;
    png([SIDE as u32; 2], &[&[0x78, 0xda][..], &block.repeat(SIDE / 128), &[3, 0], &adler.to_be_bytes()].concat())
}

#[track_caller]
fn refusal(mesh: &Mesh, body: &Value) -> String {
    let (status, reply) = mesh.try_post(CHAT, body);
    assert_eq!(status, 400, "{reply}");
    reply["error"]["message"].as_str().unwrap().to_owned()
}

#[test]
fn a_broken_or_oversized_picture_is_named() {
    let model = with_tower("qwen3_5");
    let mesh = Mesh::router(&model, "--max-request-memory 64MiB");
    let half = |name| {
        let file = fs::read(picture(name)).unwrap();
        part_of(&file[..file.len() * 2 / 3])
    };
    for (part, cause) in [
        (half("scene.png"), "broken"),
        (half("turned.jpg"), "cut short"),
        (half("lossy.webp"), "broken"),
        (half("palette.gif"), "broken"),
        (part_of(b"BM and so on"), "not a PNG, JPEG, WebP or GIF"),
        (by_url("data:image/png;base64,???"), "not base64"),
        (part_of(&black([402, 2])), "200 times"),
        (part_of(&black([7000, 7000])), "--max-request-memory"),
        (json!({"type": "input_image", "file_id": "file-1"}), "as data or by URL"),
    ] {
        let message = refusal(&mesh, &request(json!([{"role": "user", "content": [image("grey.png"), part]}])));
        assert!(message.contains("`messages[0].content[1]`") && message.contains(cause), "{cause}: {message}");
    }
    let many = |count, name| request(json!([{"role": "user", "content": vec![image(name); count]}]));
    assert!(refusal(&mesh, &many(101, "grey.png")).contains("at most 100 images"));
    assert!(refusal(&mesh, &many(50, "scene.png")).contains("maximum context length"));
}

#[test]
fn a_small_file_of_a_gigapixel_is_refused_with_no_memory_taken_for_it() {
    let model = with_tower("qwen3_5");
    let mesh = Mesh::router(&model, "--max-request-memory 256MiB");
    let peak_kib = || -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", mesh.process.pid())).unwrap();
        status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
    };
    let (file, before) = (gigapixel(), peak_kib());
    let (body, started) = (asking_about(part_of(&file)), Instant::now());
    assert!(refusal(&mesh, &body).contains("32768 by 32768 pixels"));
    println!("{} bytes refused in {:?}, with {} KiB more memory", file.len(), started.elapsed(), peak_kib() - before);
    assert!(file.len() < 200_000 && peak_kib() - before < 32 << 10);
}

#[test]
fn a_model_with_no_tower_says_so() {
    for (model, flags) in [(Model::small("llama"), ""), (with_tower("qwen3_5"), "--language-model-only")] {
        assert!(refusal(&Mesh::router(&model, flags), &asking_about(image("grey.png"))).contains("no vision tower"));
    }
}
