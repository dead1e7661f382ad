//! The secret that makes a process a member of the mesh.
//!
//! A file may list several, one a line. A process proves the first and accepts them all, so a mesh can move from one
//! secret to another while its processes restart one by one.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::{env, fmt};

use baton_protocol::{random_bytes, random_u64};

/// Anyone who can reach a mesh port sees a public key derived from the secret, and can test guesses against it.
const SECRET_BYTES_MIN: usize = 16;
/// Stops a wrong path, such as a checkpoint or a device, from being read to its end.
const FILE_BYTES_MAX: usize = 64 << 10;

/// Never empty. The first key is the one that this process proves.
#[derive(Clone)]
pub struct Secret(Vec<[u8; 32]>);

#[derive(Debug, thiserror::Error)]
pub enum SecretError {
    #[error("cannot read the mesh secret from {path}: {cause}")]
    Read { path: PathBuf, cause: io::Error },
    #[error("cannot create the mesh secret at {path}: {cause}; name another file with --secret-file")]
    Create { path: PathBuf, cause: io::Error },
    #[error(
        "{origin} has {bytes} bytes and needs at least {SECRET_BYTES_MIN}; `openssl rand -hex 32` prints a good one"
    )]
    TooShort { origin: String, bytes: usize },
    #[error("{path} is over {FILE_BYTES_MAX} bytes long, too long for a mesh secret; check --secret-file")]
    TooLong { path: PathBuf },
}

impl Secret {
    /// Whitespace around the secret is ignored, so a final newline does not split a mesh in two.
    pub fn read(path: &Path) -> Result<Self, SecretError> {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(FILE_BYTES_MAX as u64 + 1).read_to_end(&mut bytes))
            .map_err(|cause| SecretError::Read { path: path.into(), cause })?;
        if bytes.len() > FILE_BYTES_MAX {
            return Err(SecretError::TooLong { path: path.into() });
        }
        Self::new(&bytes, format!("the mesh secret in {}", path.display()))
    }

    /// Reads `baton/secret` in the user's config folder, creating it on first use. Where there is no such folder or it
    /// cannot be written, as in many containers, the user's processes share one in the temporary folder.
    pub fn of_user() -> Result<Self, SecretError> {
        let config = env::var_os("XDG_CONFIG_HOME")
            .map(PathBuf::from)
            .filter(|folder| folder.is_absolute())
            .or_else(|| Some(env::home_dir()?.join(".config")));
        match config.map(|config| Self::in_folder(&config.join("baton"))) {
            None | Some(Err(SecretError::Create { .. })) => Self::in_shared_folder(&env::temp_dir()),
            Some(result) => result,
        }
    }

    /// Anybody can make a folder of this name, and would then know the secret, so only one of our own is used.
    fn in_shared_folder(shared: &Path) -> Result<Self, SecretError> {
        let user = rustix::process::geteuid().as_raw();
        let folder = shared.join(format!("baton-{user}"));
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
        let cause = match made.and_then(|()| fs::symlink_metadata(&folder)) {
            Ok(found) if found.is_dir() && found.uid() == user && found.mode() & 0o077 == 0 => {
                return Self::in_folder(&folder);
            }
            Ok(_) => io::Error::other("the folder is not this user's alone"),
            Err(cause) => cause,
        };
        Err(SecretError::Create { path: folder.join("secret"), cause })
    }

    /// The secret that a file with these contents holds.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, SecretError> {
        Self::new(bytes, "the mesh secret".into())
    }

    fn new(bytes: &[u8], origin: String) -> Result<Self, SecretError> {
        let bytes = bytes.trim_ascii();
        if bytes.len() < SECRET_BYTES_MIN {
            return Err(SecretError::TooShort { origin, bytes: bytes.len() });
        }
        let secrets = listed(bytes).unwrap_or_else(|| vec![bytes]);
        Ok(Self(secrets.into_iter().map(|secret| blake3::derive_key("baton mesh secret", secret)).collect()))
    }

    fn in_folder(folder: &Path) -> Result<Self, SecretError> {
        let path = folder.join("secret");
        if !path.exists() {
            create(folder, &path).map_err(|cause| SecretError::Create { path: path.clone(), cause })?;
        }
        Self::read(&path)
    }

    /// A key for one purpose, which says nothing about the keys for others.
    pub(crate) fn derive(&self, purpose: &str) -> [u8; 32] {
        blake3::keyed_hash(&self.0[0], purpose.as_bytes()).into()
    }

    /// Each secret that a peer may prove, by itself.
    pub(crate) fn accepted(&self) -> impl Iterator<Item = Self> {
        self.0.iter().map(|&key| Self(vec![key]))
    }
}

/// The lines of a file, if each is one word that is long enough. Any other file is a single secret: a line break in
/// random bytes must not split them, and neither a comment nor the heading of a PEM file may let anybody in.
fn listed(bytes: &[u8]) -> Option<Vec<&[u8]>> {
    let lines = bytes.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii).filter(|line| !line.is_empty());
    lines
        .map(|line| (line.len() >= SECRET_BYTES_MIN && line.iter().all(u8::is_ascii_graphic)).then_some(line))
        .collect()
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// A hard link appears whole and never replaces a file, so of several racing processes all read the winner's secret.
fn create(folder: &Path, path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let draft = folder.join(format!(".secret-{:016x}", random_u64()));
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    let linked = writeln!(file, "{}", blake3::Hash::from_bytes(random_bytes()).to_hex())
        .and_then(|()| file.sync_all())
        .and_then(|()| fs::hard_link(&draft, path));
    fs::remove_file(&draft)?;
    match linked {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;
    use std::sync::Barrier;
    use std::thread;

    use super::*;

    fn read(contents: &[u8]) -> Result<Secret, SecretError> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, contents).unwrap();
        Secret::read(file.path())
    }

    #[test]
    fn only_whitespace_around_a_secret_is_ignored() {
        let secret = Secret::from_bytes(b"0123456789abcdef").unwrap();
        assert_eq!(read(b" 0123456789abcdef\r\n").unwrap().0, secret.0);
        assert_ne!(read(b"01234567 89abcdef").unwrap().0, secret.0);
        assert_eq!(format!("{secret:?}"), "Secret(..)");
    }

    #[test]
    fn each_line_of_a_list_is_a_secret() {
        let [old, new] = [b"0123456789abcdef", b"fedcba9876543210"].map(|line| read(line).unwrap().0[0]);
        assert_eq!(read(b"fedcba9876543210\r\n\n  0123456789abcdef\n").unwrap().0, [new, old]);
    }

    #[test]
    fn any_other_file_of_several_lines_is_one_secret() {
        let files: [&[u8]; 4] = [
            b"0123456789abcdef\n\xff123456789abcdef",
            b"0123456789abcdef\nAA==",
            b"# the secret of our mesh\n0123456789abcdef",
            b"-----BEGIN SOMETHING-----\n0123456789abcdef\n-----END SOMETHING-----",
        ];
        for file in files {
            assert_eq!(read(file).unwrap().0, [blake3::derive_key("baton mesh secret", file)]);
        }
    }

    #[test]
    fn a_short_long_or_missing_file_is_refused() {
        assert!(matches!(read(b"0123456789abcde\n"), Err(SecretError::TooShort { bytes: 15, .. })));
        assert!(matches!(read(&[b'x'; FILE_BYTES_MAX + 1]), Err(SecretError::TooLong { .. })));
        let missing = tempfile::tempdir().unwrap().path().join("absent");
        assert!(Secret::read(&missing).unwrap_err().to_string().contains("absent"));
    }

    #[test]
    fn a_folder_in_a_shared_place_is_used_only_while_it_is_private() {
        let shared = tempfile::tempdir().unwrap();
        let secret = || Secret::in_shared_folder(shared.path()).map(|secret| secret.0);
        assert_eq!(secret().unwrap(), secret().unwrap());
        let folder = fs::read_dir(&shared).unwrap().next().unwrap().unwrap().path();
        fs::set_permissions(folder, fs::Permissions::from_mode(0o777)).unwrap();
        assert!(secret().unwrap_err().to_string().contains("not this user's alone"));
    }

    #[test]
    fn racing_first_uses_agree_on_one_private_file() {
        let home = tempfile::tempdir().unwrap();
        let folder = home.path().join("config/baton");
        let start = Barrier::new(8);
        let first_use = || {
            start.wait();
            Secret::in_folder(&folder).unwrap().0
        };
        let secrets =
            thread::scope(|scope| [(); 8].map(|()| scope.spawn(first_use)).map(|racer| racer.join().unwrap()));

        assert!(secrets.iter().all(|secret| *secret == secrets[0]));
        assert_ne!(secrets[0], Secret::in_folder(home.path()).unwrap().0);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
        assert_eq!(fs::metadata(folder.join("secret")).unwrap().permissions().mode() & 0o777, 0o600);
    }
}
