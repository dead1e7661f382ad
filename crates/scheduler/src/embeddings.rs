//! The embeddings that one sequence has at hand, and those that it has asked for.
//!
//! An image is asked for only when its positions are about to be computed, so a cached prefix costs no encoding.

use std::collections::BTreeMap;
use std::ops::Range;

use baton_protocol::{Blob, Content, Media, MediaItem, MediaRows};

/// The most images that one sequence holds or awaits. Several encode workers can then work for it at once.
const IMAGES_AHEAD: usize = 4;

pub struct Embeddings {
    media: Media,
    /// By the item's number. `None` until it arrives.
    images: BTreeMap<usize, Option<Blob>>,
}

impl Embeddings {
    pub fn new(media: &Media) -> Self {
        Self { media: media.clone(), images: BTreeMap::new() }
    }

    pub fn media(&self) -> &Media {
        &self.media
    }

    /// Takes the positions that are still to be computed, and returns the items that must now be asked for.
    pub fn look_ahead(&mut self, positions: Range<usize>) -> Vec<usize> {
        let items = self.media.after(positions.start).take_while(|(_, item)| item.start() < positions.end);
        let images = items.take(IMAGES_AHEAD).filter(|(_, item)| matches!(item.content, Content::Image(_)));
        let mut next = Vec::from_iter(images.map(|(index, _)| index));
        self.images.retain(|index, _| next.contains(index));
        next.retain(|index| !self.images.contains_key(index));
        self.images.extend(next.iter().map(|&index| (index, None)));
        next
    }

    pub fn arrived(&mut self, index: usize, rows: Blob) {
        if let Some(awaited) = self.images.get_mut(&index) {
            *awaited = Some(rows);
        }
    }

    fn rows_of<'a>(&'a self, index: usize, item: &'a MediaItem) -> Option<&'a Blob> {
        match &item.content {
            Content::Rows(rows) => Some(rows),
            Content::Image(_) | Content::Omitted => self.images.get(&index)?.as_ref(),
        }
    }

    /// How many positions from `start` on have all that they need.
    pub fn ready_from(&self, start: usize) -> usize {
        let lacking = self.media.after(start).find(|&(index, item)| self.rows_of(index, item).is_none());
        lacking.map_or(usize::MAX, |(_, item)| item.start().saturating_sub(start))
    }

    /// For positions that are ready.
    pub fn rows(&self, positions: Range<usize>) -> MediaRows {
        let mut embeddings = Vec::new();
        for (index, item) in self.media.after(positions.start).take_while(|(_, item)| item.start() < positions.end) {
            let Blob(rows) = self.rows_of(index, item).expect("only positions that are ready are planned");
            let (row_bytes, mut before) = (rows.len() / item.rows(), 0);
            for run in &item.runs {
                let (start, end) = (run.start.max(positions.start), run.end.min(positions.end));
                if start < end {
                    let [from, to] = [start, end].map(|position| (before + position - run.start) * row_bytes);
                    embeddings.push((start - positions.start, rows.slice(from..to)));
                }
                before += run.len();
            }
        }
        MediaRows { embeddings, rotary: self.media.rotary(positions) }
    }
}

#[cfg(test)]
mod tests {
    use baton_pages::Digest;

    use super::*;

    /// Six images, at 10, 20 and so on, each with two runs of two.
    fn six_images() -> Embeddings {
        let image = |start| MediaItem {
            digest: Digest::of(["any"]),
            runs: vec![start..start + 2, start + 3..start + 5],
            grid: None,
            content: Content::Image(Blob(Vec::new().into())),
        };
        Embeddings::new(&Media::new((10..70).step_by(10).map(image).collect()))
    }

    #[test]
    fn only_a_few_of_the_images_that_are_not_cached_are_asked_for_and_each_once() {
        let mut embeddings = six_images();
        assert_eq!(embeddings.look_ahead(15..99), [1, 2, 3, 4]);
        assert!(embeddings.look_ahead(24..99).is_empty());
        assert_eq!(embeddings.look_ahead(25..99), [5]);
        // Its pages were taken away.
        assert_eq!(embeddings.look_ahead(0..15), [0]);
    }

    #[test]
    fn a_chunk_stops_before_an_image_that_has_not_arrived_and_takes_its_own_part_of_one_that_has() {
        let mut embeddings = six_images();
        embeddings.look_ahead(0..99);
        assert_eq!([4, 11].map(|start| embeddings.ready_from(start)), [6, 0]);
        embeddings.arrived(0, Blob(b"aabbccdd".to_vec().into()));
        assert_eq!(embeddings.ready_from(11), 9);
        assert_eq!(embeddings.rows(11..14).embeddings, [(0, "bb".into()), (2, "cc".into())]);
    }
}
