//! Reads the one tensor of a file that `torch.save` wrote.
//!
//! Such a file is a zip of the tensor's storage and of a pickle that describes it. The pickle is never run: its names
//! and numbers are listed in order, and must be exactly those of a plain tensor.

use std::io::{Cursor, Read};

use half::{bf16, f16};
use zip::ZipArchive;

/// A tensor's pickle has some 150 bytes.
const PICKLE_BYTES_MAX: usize = 4096;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum TensorError {
    #[error("it is not a whole file from torch.save")]
    Format,
    #[error("it must hold one dense tensor of float32, bfloat16 or float16, and nothing else")]
    Content,
    #[error("its shape is {0:?}, and this model takes [tokens, {1}]")]
    Shape(Vec<usize>, usize),
}

/// The values of a tensor of `[rows, width]` or `[1, rows, width]`, row by row. There are no more than the file has.
pub fn read_rows(file: &[u8], width: usize) -> Result<Vec<f32>, TensorError> {
    let mut archive = ZipArchive::new(Cursor::new(file)).map_err(|_| TensorError::Format)?;
    let pickle = entry(&mut archive, "/data.pkl", PICKLE_BYTES_MAX).ok_or(TensorError::Format)?;
    let (names, numbers) = list(&pickle).ok_or(TensorError::Content)?;
    let names = Vec::from_iter(names.into_iter().filter(|&name| name != "collections\nOrderedDict"));
    let names = names.strip_prefix(&["torch._utils\n_rebuild_parameter"]).unwrap_or(&names);
    let (size, widen): (usize, fn(&[u8]) -> f32) = match names.strip_prefix(&["torch._utils\n_rebuild_tensor_v2"]) {
        Some(["torch\nFloatStorage"]) => (4, |it| f32::from_le_bytes([it[0], it[1], it[2], it[3]])),
        Some(["torch\nBFloat16Storage"]) => (2, |it| bf16::from_le_bytes([it[0], it[1]]).to_f32()),
        Some(["torch\nHalfStorage"]) => (2, |it| f16::from_le_bytes([it[0], it[1]]).to_f32()),
        _ => return Err(TensorError::Content),
    };
    // The storage's length and the tensor's offset in it come first, and then its shape and its strides.
    let [_, offset, ref sides @ ..] = numbers[..] else { return Err(TensorError::Content) };
    let (rows, row_stride, stride) = match *sides {
        [rows, columns, down, across] | [1, rows, columns, _, down, across] if columns == width => (rows, down, across),
        _ => return Err(TensorError::Shape(sides[..sides.len() / 2].to_vec(), width)),
    };
    if entry(&mut archive, "/byteorder", 16).is_some_and(|order| order != b"little") {
        return Err(TensorError::Content);
    }
    let storage = entry(&mut archive, "/data/0", file.len()).ok_or(TensorError::Format)?;
    // Strides of 0 could make any number of rows out of a few bytes.
    if rows * width * size > storage.len() {
        return Err(TensorError::Content);
    }
    let value = |index: usize| {
        let at = offset + index / width * row_stride + index % width * stride;
        storage.get(at * size..(at + 1) * size).map(widen).ok_or(TensorError::Format)
    };
    (0..rows * width).map(value).collect()
}

fn entry(archive: &mut ZipArchive<Cursor<&[u8]>>, suffix: &str, bytes_max: usize) -> Option<Vec<u8>> {
    let name = archive.file_names().find(|name| name.ends_with(suffix))?.to_owned();
    let mut content = Vec::new();
    archive.by_name(&name).ok()?.take(bytes_max as u64).read_to_end(&mut content).ok()?;
    Some(content)
}

/// The globals and the whole numbers of a pickle, if it has only the instructions that a tensor needs.
fn list(mut pickle: &[u8]) -> Option<(Vec<&str>, Vec<usize>)> {
    let (mut names, mut numbers) = (Vec::new(), Vec::new());
    let number = |bytes: &[u8]| bytes.iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte));
    loop {
        match *pickle.split_off_first()? {
            b'.' => return Some((names, numbers)),
            b'c' => {
                let (end, _) = pickle.iter().enumerate().filter(|&(_, &byte)| byte == b'\n').nth(1)?;
                names.push(str::from_utf8(&pickle.split_off(..end + 1)?[..end]).ok()?);
            }
            b'K' => numbers.push(number(pickle.split_off(..1)?)),
            b'M' => numbers.push(number(pickle.split_off(..2)?)),
            b'J' => numbers.push(number(pickle.split_off(..4)?)),
            // A string, which names the storage or its device.
            b'X' => {
                let len = number(pickle.split_off(..4)?);
                pickle.split_off(..len)?;
            }
            // The protocol's version, and places in the memo.
            0x80 | b'q' | b'h' => pickle = pickle.get(1..)?,
            // Marks, tuples, calls, the storage's id, true and false.
            b'(' | b')' | b't' | b'R' | b'Q' | 0x85..=0x89 => {}
            _ => return None,
        }
    }
}
