//! The parts of a prompt whose embeddings do not come from its tokens: images, and rows that a client gave.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use baton_pages::{Digest, ModelId};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::Peer;

/// Of all the content of one prompt. It travels in one message with the tokens.
pub const MEDIA_BYTES_MAX: usize = 12 << 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Media {
    /// In the prompt's order. Their positions hold placeholder tokens.
    pub items: Arc<[MediaItem]>,
    /// The encode workers that have the sequence's weights.
    pub encoders: Vec<Peer>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MediaItem {
    /// Stands for the content, and for every setting that decides its rows.
    pub digest: Digest,
    /// The positions that take its rows, in order. Other tokens lie between an image's tiles.
    pub runs: Vec<Range<usize>>,
    /// With M-RoPE, the rows and columns that its one run forms.
    pub grid: Option<[usize; 2]>,
    pub content: Content,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Content {
    /// The file that the client sent.
    Image(Blob),
    /// In little-endian float32, as all embeddings are.
    Rows(Blob),
    /// The message asks for nothing to be computed.
    Omitted,
}

/// Asks a worker for an image's embeddings, which it has or computes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Embed {
    pub model: ModelId,
    /// As [`crate::Namespace::private_salt`]. Nobody can tell by the time taken which images another has sent.
    pub salt: String,
    pub digest: Digest,
    pub file: Blob,
}

/// Announces the raw bytes that answer an [`Embed`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Embedded {
    pub bytes: usize,
    /// Over the image's digest and those bytes, taken when they were computed.
    pub checksum: Digest,
}

/// What media changes in one sequence's rows of a step.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MediaRows {
    /// Each replaces the embeddings of the rows from this one on, counted from the sequence's first in the step.
    /// Only a replica's leader needs them, so they are never sent.
    #[serde(skip)]
    pub embeddings: Vec<(usize, Bytes)>,
    /// Unless it is empty, rope takes each row's time, height and width from here, and not its position.
    pub rotary: Vec<[u32; 3]>,
}

impl MediaItem {
    pub fn start(&self) -> usize {
        self.runs.first().map_or(0, |run| run.start)
    }

    pub fn end(&self) -> usize {
        self.runs.last().map_or(0, |run| run.end)
    }

    pub fn rows(&self) -> usize {
        self.runs.iter().map(Range::len).sum()
    }
}

impl Media {
    pub fn new(items: Vec<MediaItem>) -> Self {
        Self { items: items.into(), encoders: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub fn bytes(&self) -> usize {
        let bytes = |item: &MediaItem| match &item.content {
            Content::Image(blob) | Content::Rows(blob) => blob.0.len(),
            Content::Omitted => 0,
        };
        self.items.iter().map(bytes).sum()
    }

    /// Enough to find cached pages by.
    pub fn without_content(&self) -> Self {
        Self::new(self.items.iter().map(|item| MediaItem { content: Content::Omitted, ..item.clone() }).collect())
    }

    /// What each item adds to the keys of pages, and from which position.
    pub fn marks(&self) -> Vec<(usize, Digest)> {
        let mark = |item: &MediaItem| {
            let ends = item.runs.iter().flat_map(|run| [run.start, run.end]);
            let places = Vec::from_iter(ends.flat_map(|position| (position as u64).to_le_bytes()));
            (item.start(), Digest::of([item.digest.as_bytes().as_slice(), &places]))
        };
        self.items.iter().map(mark).collect()
    }

    /// The items that end after `position`, with their numbers.
    pub fn after(&self, position: usize) -> impl Iterator<Item = (usize, &MediaItem)> {
        let first = self.items.partition_point(|item| item.end() <= position);
        (first..).zip(&self.items[first..])
    }

    pub fn covers(&self, position: usize) -> bool {
        self.after(position).next().is_some_and(|(_, item)| item.runs.iter().any(|run| run.contains(&position)))
    }

    /// As [`MediaRows::rotary`]. A grid's rows share one time, and the text after it goes on from its longer side.
    pub fn rotary(&self, positions: Range<usize>) -> Vec<[u32; 3]> {
        if self.items.first().is_none_or(|item| item.grid.is_none()) {
            return Vec::new();
        }
        let place = |position: usize| {
            let mut saved = 0;
            for item in self.items.iter().take_while(|item| item.start() <= position) {
                let Some([rows, columns]) = item.grid else { continue };
                if position < item.end() {
                    let (time, within) = (item.start() - saved, position - item.start());
                    return [time, time + within / columns, time + within % columns];
                }
                saved += rows * columns - rows.max(columns);
            }
            [position - saved; 3]
        };
        positions.map(|position| place(position).map(|axis| axis as u32)).collect()
    }
}

/// Bytes that are sent as one string of them, and never shown in a log.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Blob(#[serde(with = "baton_pages::byte_string")] pub Bytes);

impl fmt::Debug for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.0.len())
    }
}

#[cfg(test)]
mod tests {
    use ciborium::Value;

    use super::*;
    use crate::Params;

    fn grids(grids: &[(usize, [usize; 2])]) -> Media {
        let item = |&(start, grid): &(usize, [usize; 2])| MediaItem {
            digest: Digest::of(["any"]),
            runs: std::iter::once(start..start + grid[0] * grid[1]).collect(),
            grid: Some(grid),
            content: Content::Image(Blob(vec![7; 5000].into())),
        };
        Media::new(grids.iter().map(item).collect())
    }

    #[test]
    fn text_goes_on_from_the_longer_side_of_each_grid() {
        let media = grids(&[(1, [2, 3]), (8, [2, 1])]);
        assert_eq!(media.rotary(0..4), [[0, 0, 0], [1, 1, 1], [1, 1, 2], [1, 1, 3]]);
        assert_eq!(media.rotary(6..11), [[1, 2, 3], [4, 4, 4], [5, 5, 5], [5, 6, 5], [7, 7, 7]]);
    }

    #[test]
    fn a_message_names_media_only_if_it_has_some() {
        let names_it = |params: &Params| format!("{:?}", Value::serialized(params).unwrap()).contains("media");
        let (params, mut bytes) = (Params { media: grids(&[(1, [2, 3])]), ..Params::default() }, Vec::new());
        assert!(names_it(&params) && !names_it(&Params::default()));
        ciborium::into_writer(&params, &mut bytes).unwrap();
        assert_eq!(ciborium::from_reader::<Params, _>(&bytes[..]).unwrap(), params);
    }
}
