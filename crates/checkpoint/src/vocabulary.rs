//! The file that holds a model's vocabulary, in either of its two forms.

use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::{Error, files};

/// Cheap to keep: nothing is read until it is asked for.
#[derive(Clone, Debug)]
pub struct VocabularyFile {
    path: PathBuf,
}

pub enum Vocabulary {
    /// The text of a tokenizer.json, without any byte-order mark.
    Tokenizers(Vec<u8>),
    /// The bytes of each token in a tiktoken.model. An id is also its rank as a merge; special tokens come after.
    Tiktoken(Vec<Vec<u8>>),
}

impl VocabularyFile {
    pub(crate) fn find(folder: &Path) -> Option<Self> {
        let mut paths = files::VOCABULARIES.iter().map(|name| folder.join(name));
        paths.find(|path| path.exists()).map(|path| Self { path })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn read(&self) -> Result<Vocabulary, Error> {
        let content = files::read(&self.path)?.ok_or_else(|| Error::invalid(&self.path, "it has been removed"))?;
        let content = content.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&content);
        if self.path.ends_with(files::VOCABULARIES[0]) {
            return Ok(Vocabulary::Tokenizers(content.to_vec()));
        }
        let lines = content.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii).filter(|line| !line.is_empty());
        let tokens = lines.enumerate().map(|(rank, line)| {
            let problem = || format!("entry {} is not a token in base64 and then its rank, {rank}", rank + 1);
            token_of_rank(line, rank).ok_or_else(|| Error::invalid(&self.path, problem()))
        });
        tokens.collect::<Result<_, _>>().map(Vocabulary::Tiktoken)
    }
}

fn token_of_rank(line: &[u8], rank: usize) -> Option<Vec<u8>> {
    let (token, stated) = str::from_utf8(line).ok()?.split_once(' ')?;
    STANDARD.decode(token).ok().filter(|_| stated.parse() == Ok(rank))
}
