//! Finds and clears files of the wrong type at the paths that a directory store needs.

use std::fmt;
use std::fs::{self, File, FileType};
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use kvrelay_core::warn_limited;

use super::files::{Files, found, named_entries, random_name};
use crate::ObjectName;

/// What the store keeps at a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Expected {
    File,
    Folder,
}

/// A file of the wrong type in a directory store, such as a FIFO or a folder under an object's
/// name. It keeps the store from writing there. Its `Display` names the path and both types.
#[derive(Clone, Debug)]
pub struct Obstacle {
    path: PathBuf,
    expected: Expected,
    /// Its own type: a link is not followed.
    kind: FileType,
    object: Option<ObjectName>,
}

impl Obstacle {
    /// The obstacle at `path`, if there is one. A link to what is expected is not an obstacle.
    pub(super) fn at(path: &Path, expected: Expected) -> io::Result<Option<Self>> {
        let Some(own) = found(fs::symlink_metadata(path))? else { return Ok(None) };
        let kind = own.file_type();
        let target = if kind.is_symlink() { found(fs::metadata(path))? } else { Some(own) };
        let fits = target.is_some_and(|target| match expected {
            Expected::File => target.is_file(),
            Expected::Folder => target.is_dir(),
        });
        Ok((!fits).then(|| Self { path: path.to_owned(), expected, kind, object: None }))
    }

    /// The object whose path it occupies, or `None` if it occupies the path of a folder.
    pub fn object(&self) -> Option<ObjectName> {
        self.object
    }

    /// Frees the obstacle's path. An obstacle that may hold somebody's data is renamed, and any
    /// other is deleted.
    pub(super) fn clear(&self) -> io::Result<()> {
        let holds_no_data = match self.expected {
            Expected::File if self.kind.is_dir() => found(fs::remove_dir(&self.path)).is_ok(),
            Expected::File => return found(fs::remove_file(&self.path)).map(drop),
            Expected::Folder => false,
        };
        if holds_no_data { Ok(()) } else { self.move_aside() }
    }

    fn move_aside(&self) -> io::Result<()> {
        let mut aside = self.path.clone().into_os_string();
        aside.push(format!(".displaced-{}", &random_name()?.to_string()[..16]));
        // Another process may already have cleared the obstacle, and put the store's own file or
        // folder there. So rename onto a placeholder of the obstacle's type: that fails for the
        // other type.
        let is_folder = self.kind.is_dir();
        if is_folder {
            fs::create_dir(&aside)?
        } else {
            drop(File::create_new(&aside)?)
        }
        let Err(cause) = fs::rename(&self.path, &aside) else {
            warn_limited!(to = ?aside, "{self}, so it is renamed");
            return Ok(());
        };
        if is_folder {
            fs::remove_dir(&aside)?
        } else {
            fs::remove_file(&aside)?
        }
        Self::at(&self.path, self.expected)?.map_or(Ok(()), |_| Err(cause))
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            kind if kind.is_dir() => "a folder",
            kind if kind.is_file() => "a file",
            kind if kind.is_fifo() => "a FIFO",
            kind if kind.is_socket() => "a socket",
            kind if kind.is_symlink() => "a broken or wrong link",
            _ => "a device",
        };
        let expected = match self.expected {
            Expected::File => "a file",
            Expected::Folder => "a folder",
        };
        write!(f, "{} is {kind} where the store needs {expected}", self.path.display())
    }
}

/// Clears the obstacle at `path`, if there is one.
pub(super) fn clear_obstacle(path: &Path, expected: Expected) -> io::Result<()> {
    Obstacle::at(path, expected)?.map_or(Ok(()), |obstacle| obstacle.clear())
}

impl Files {
    /// The obstacles in the places of objects and of their folders.
    pub(super) fn obstacles(&self) -> io::Result<Vec<Obstacle>> {
        let mut obstacles = Vec::new();
        for first_byte in 0..=u8::MAX {
            let folder = self.folder(first_byte);
            obstacles.extend(Obstacle::at(&folder, Expected::Folder)?);
            for (path, name, entry) in named_entries(&folder, ".kv")? {
                if !entry.is_file()
                    && name.as_bytes()[0] == first_byte
                    && let Some(obstacle) = Obstacle::at(&path, Expected::File)?
                {
                    obstacles.push(Obstacle { object: Some(name), ..obstacle });
                }
            }
        }
        Ok(obstacles)
    }
}
