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
use crate::harness::{Mesh, Model, together};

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

/// No two of these can be decoded at once, nor one beside its request's tokenizing.
#[test]
fn large_pictures_wait_for_memory_in_turn() {
    let model = with_tower("qwen3_5");
    let mesh = Mesh::router(&model, "--max-request-memory 64MiB");
    let (large, broken) = (black([4800, 4800]), png([8, 8], b"no rows"));
    let bodies = Vec::from_iter((0..3).map(|padding| {
        let parts = [part_of(&[large.clone(), vec![padding; 50_000]].concat()), part_of(&broken)];
        request(json!([{"role": "user", "content": parts}]))
    }));
    for message in together(&bodies, |body| refusal(&mesh, body)) {
        assert!(message.contains("`messages[0].content[1]`") && message.contains("broken"), "{message}");
    }
}

fn chunk(name: &[u8], data: &[u8]) -> Vec<u8> {
    [name, &(data.len() as u32).to_le_bytes(), data, &[0][..data.len() % 2]].concat()
}

#[test]
fn sizes_inside_a_file_cannot_pass_those_of_its_header() {
    let webp = |flags, chunks: &[u8]| {
        chunk(b"RIFF", &[b"WEBP", &chunk(b"VP8X", &[flags, 0, 0, 0, 0, 0, 0, 0, 0, 0])[..], chunks].concat())
    };
    let animated =
        |frame: &[u8]| webp(2, &[chunk(b"ANIM", &[0; 6]), chunk(b"ANMF", &[&[0; 16], frame].concat())].concat());
    let [small, huge] = [b"\x01\0\x01\0", b"\xff\x3f\xff\x3f"].map(|it| [&b"\0\0\0\x9d\x01\x2a"[..], it].concat());
    let (small, exif) = (chunk(b"VP8 ", &small), b"EXIF\xf0\xff\xff\xff".to_vec());
    assert!(baton_media::inspect(&animated(&small)).is_ok());
    for (file, cause) in [
        (webp(8, &[small.clone(), exif.clone()].concat()), "cut short"),
        (animated(&[small, exif].concat()), "cut short"),
        (webp(0, &chunk(b"VP8 ", &huge)), "16383 by 16383"),
        (animated(&chunk(b"VP8 ", &huge)), "16383 by 16383"),
        (animated(&[chunk(b"ALPH", &[0; 2]), chunk(b"JUNK", &huge)].concat()), "16383 by 16383"),
        (b"GIF89a\x01\0\x01\0\x80\0\0\0\0\0\0\0\0,\0\0\0\0\0\x04\0\x04\0\x02\x02\x44\x01\0;".to_vec(), "canvas"),
    ] {
        let message = baton_media::check(&file).unwrap_err().to_string();
        assert!(message.contains(cause), "{cause}: {message}");
    }
}

#[test]
fn a_jpeg_with_a_scan_for_each_component_is_charged_for_its_coefficients() {
    let mut file = fs::read(picture("turned.jpg")).unwrap();
    let whole = baton_media::inspect(&file).unwrap();
    let pixels = whole.width * whole.height;
    assert_eq!(whole.decoding_bytes, 3 * pixels + file.len());
    let scan = file.windows(5).rposition(|bytes| bytes == [0xff, 0xda, 0, 12, 3]).unwrap();
    file.drain(scan + 7..scan + 11);
    file[scan + 3..scan + 5].copy_from_slice(&[8, 1]);
    // At least one and a half coefficients a pixel, of four bytes each.
    assert!(baton_media::inspect(&file).unwrap().decoding_bytes >= (3 + 6) * pixels + file.len());
}
