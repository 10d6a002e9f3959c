//! Creates, checks and maps a segment's file.
//!
//! All of the file's memory is allocated before it is mapped. A page that the mount could not supply
//! later would end the engine with SIGBUS.
#![allow(unsafe_code)]

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock, Weak};
use std::thread;
use std::time::Duration;

use kvrelay_core::memory::{Pinning, Pools};
use memmap2::MmapRaw;
use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate, fstatfs, statfs};
use rustix::io::{Errno, retry_on_intr};

use super::index::Index;
use super::layout::{Field, Layout, Tables};
use super::locks::Locks;
use super::objects::Objects;
use crate::blocking::{self, START_TIMEOUT};

const MAGIC: u64 = u64::from_le_bytes(*b"kvrelay\x01");
/// The version of the layout. The objects in the pages have a version of their own.
const VERSION: u64 = 1;
const TMPFS: u32 = 0x0102_1994;
const HUGETLBFS: u32 = 0x9584_58f6;
/// Another engine may be allocating the segment, which takes about a second for each few GB.
const CREATION_PATIENCE: Duration = Duration::from_secs(600);
/// A signal undoes an allocation, so a large one is made in steps.
const ALLOCATION_STEP: u64 = 1 << 30;
/// How often a process checks that the file which it has mapped still exists.
const DELETION_CHECK: Duration = Duration::from_secs(1);
/// A file that starts with so many zeros is taken for a segment whose creator was killed.
const BLANK_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Access {
    /// The segment is created if there is none, and must have this `max_bytes`.
    Create(u64),
    Existing,
    /// Like `Existing`, and the segment may be another user's, as for root's tools.
    Tool,
}

/// A mapping of a whole segment.
#[derive(Debug)]
pub(super) struct Segment {
    // Declared first, so that the memory is unpinned before it is unmapped.
    pinning: OnceLock<Pinning>,
    mapping: MmapRaw,
    pub(super) layout: Layout,
    header: Header,
    inode: u64,
    /// The index's count of changes when this process last gave up waiting for the index's lock.
    pub(super) stuck_at: AtomicU64,
}

impl Segment {
    fn map(file: &File, header: Header) -> io::Result<Self> {
        let mapping = memmap2::MmapOptions::new().len(header.size as usize).map_raw(file)?;
        let (layout, inode) = (Layout::of(header.size), file.metadata()?.ino());
        let (pinning, stuck_at) = (OnceLock::new(), AtomicU64::new(u64::MAX));
        Ok(Self { pinning, mapping, layout, header, inode, stuck_at })
    }

    pub(super) fn base(&self) -> *mut u8 {
        self.mapping.as_mut_ptr()
    }

    pub(super) fn tables(&self) -> Tables<'_> {
        // SAFETY: the mapping is aligned and longer than its layout's front, which every process reads
        // and writes only as atomics.
        let words = unsafe {
            std::slice::from_raw_parts(self.base().cast(), self.layout.front_bytes() / 8)
        };
        Tables { words, layout: self.layout }
    }
}

/// The words of the header that never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Header {
    magic: u64,
    version: u64,
    size: u64,
    id: u64,
}

impl Header {
    /// Reads from the file, because a mapping of a truncated file would fault.
    fn read(file: &File) -> io::Result<Self> {
        let mut words = [[0; 8]; 4];
        file.read_at(words.as_flattened_mut(), 0)?;
        let [magic, version, size, id] = words.map(u64::from_ne_bytes);
        Ok(Self { magic, version, size, id })
    }
}

/// The segment at a path. If the file is deleted or replaced while engines run, they move to the new one.
#[derive(Debug)]
pub(super) struct SegmentFile {
    pub(super) path: PathBuf,
    access: Access,
    mapped: Mutex<Option<Arc<Segment>>>,
    /// Each mapping is pinned for the device of these pools.
    pinned_for: Mutex<Option<Pools>>,
}

impl SegmentFile {
    pub(super) fn open(path: PathBuf, access: Access) -> io::Result<Arc<Self>> {
        let mount = path.parent().map(Path::to_owned).unwrap_or_default();
        let kind = blocking::at_start_up(move || Ok(statfs(&mount)?.f_type as u32))?;
        let kind = kind
            .ok_or_else(|| refusal(format!("its mount has not answered for {START_TIMEOUT:?}")))?;
        if ![TMPFS, HUGETLBFS].contains(&kind) {
            return Err(refusal(
                "its mount is neither tmpfs nor hugetlbfs. For a disk, give a directory's path as the url",
            ));
        }
        let (mapped, pinned_for) = Default::default();
        let file = Arc::new(Self { path, access, mapped, pinned_for });
        let objects = file.objects()?;
        // A rebuild makes the engines wait, so a tool leaves it to them.
        if access != Access::Tool
            && let Err(cause) = objects.repair()
            && cause.kind() != ErrorKind::TimedOut
        {
            return Err(cause);
        }
        let watched = Arc::downgrade(&file);
        thread::Builder::new()
            .name("kvrelay-shm".into())
            .spawn(|| Self::unmap_if_deleted(watched))?;
        Ok(file)
    }

    /// A rank that makes no calls would keep a deleted segment's memory, which the next segment may need.
    fn unmap_if_deleted(file: Weak<Self>) {
        while let Some(file) = {
            thread::sleep(DELETION_CHECK);
            file.upgrade()
        } {
            let mut mapped = file.mapped.lock();
            let inode = fs::symlink_metadata(&file.path).ok().map(|file| file.ino());
            mapped.take_if(|segment| Some(segment.inode) != inode);
        }
    }

    /// Takes effect with the next call. A mapping can be pinned only once, so that call maps the file anew.
    pub(super) fn pin_for(&self, pools: Pools) {
        *self.pinned_for.lock() = Some(pools);
        *self.mapped.lock() = None;
    }

    pub(super) fn current_id(&self) -> Option<u64> {
        self.objects().ok().map(|objects| objects.segment.header.id)
    }

    /// Opens the file anew, so that the call has locks of its own.
    pub(super) fn objects(&self) -> io::Result<Objects> {
        let locks = Locks(self.open_file()?);
        let (metadata, mut mapped) = (locks.0.metadata()?, self.mapped.lock());
        self.check_owner(&metadata)?;
        let current = (metadata.ino(), metadata.len(), Header::read(&locks.0)?);
        // The old mapping goes first, since the new segment may need its memory.
        let segment =
            match mapped.take().filter(|it| (it.inode, it.header.size, it.header) == current) {
                Some(segment) => segment,
                None => Arc::new(self.attach(&locks)?),
            };
        if let Some(pools) = &*self.pinned_for.lock() {
            // SAFETY: the segment unpins its mapping before unmapping it, and each copy keeps the segment.
            segment
                .pinning
                .get_or_init(|| unsafe { pools.pin(segment.base() as usize, segment.header.size) });
        }
        Ok(Objects { segment: mapped.insert(segment).clone(), locks })
    }

    fn open_file(&self) -> io::Result<File> {
        let creates = matches!(self.access, Access::Create(_));
        let mut options = File::options();
        options.read(true).write(true).create(creates).mode(0o600);
        options.custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(&self.path).map_err(
            |cause| match cause.kind() {
                ErrorKind::NotFound if !creates => {
                    refusal("it does not exist. An engine with max_bytes creates it")
                }
                _ => cause,
            },
        )
    }

    /// Anybody may create a file in `/dev/shm`, and could then read and change the engines' KV.
    fn check_owner(&self, file: &Metadata) -> io::Result<()> {
        let (owner, user) = (file.uid(), rustix::process::geteuid().as_raw());
        if !file.is_file() {
            Err(refusal("it is not a regular file"))
        } else if self.access == Access::Tool {
            Ok(())
        } else if owner != user {
            Err(refusal(format!("it belongs to the user {owner}, and this engine runs as {user}")))
        } else if file.mode() & 0o077 != 0 {
            Err(refusal(format!(
                "its mode is {:o}, so other users can open it. Delete it, or choose another name",
                file.mode() & 0o777
            )))
        } else {
            Ok(())
        }
    }

    fn attach(&self, locks: &Locks) -> io::Result<Segment> {
        let file = &locks.0;
        let wanted = match self.access {
            Access::Create(max_bytes) => Some(size_within(file, max_bytes)?),
            _ => None,
        };
        if Header::read(file)?.magic == 0
            && let Some(size) = wanted
        {
            let lock = locks.index(CREATION_PATIENCE)?;
            let _lock =
                lock.ok_or_else(|| refusal("the engine that is creating it does not finish"))?;
            let len = file.metadata()?.len();
            if is_unfinished(file)? && [0, size].contains(&len) {
                // A killed creator may have allocated more, beyond the file's end.
                file.set_len(len)?;
                return self.create(file, size);
            }
        }
        let (header, metadata) = (Header::read(file)?, file.metadata()?);
        let (size, remedy) = (metadata.len(), "Delete it, or choose another name");
        let is_whole = header.size == size && Layout::of(size).pages > 0;
        if header.magic == 0 && is_unfinished(file)? {
            return Err(refusal(format!(
                "an engine is still creating it, or was killed while it did. {remedy}"
            )));
        } else if header.magic != MAGIC {
            return Err(refusal(format!("it is another program's file, or is damaged. {remedy}")));
        } else if header.version != VERSION {
            return Err(refusal(format!(
                "it has version {}, and this release reads {VERSION}. {remedy}",
                header.version
            )));
        } else if !is_whole {
            return Err(refusal(format!(
                "it is damaged: it has {size} of its {} bytes. {remedy}",
                header.size
            )));
        } else if let Some(wanted) = wanted.filter(|wanted| *wanted != size) {
            return Err(refusal(format!(
                "it has {size} bytes, and max_bytes asks for {wanted}. Give all its engines the same max_bytes. For another size, delete it or choose another name"
            )));
        }
        if metadata.blocks() * 512 < size {
            allocate(file, size)?;
        }
        Segment::map(file, header)
    }

    fn create(&self, file: &File, size: u64) -> io::Result<Segment> {
        if let Err(cause) = allocate(file, size).and_then(|()| file.set_len(size)) {
            // Engines that wait for the lock still have the file open, which would keep its memory.
            let _ = file.set_len(0).and(fs::remove_file(&self.path));
            return Err(cause);
        }
        let id = getrandom::u64().map_err(|cause| io::Error::other(cause.to_string()))?;
        let segment = Segment::map(file, Header { magic: MAGIC, version: VERSION, size, id })?;
        let tables = segment.tables();
        for (field, value) in [(Field::Version, VERSION), (Field::Size, size), (Field::Id, id)] {
            tables.set_field(field, value);
        }
        Index(tables).rebuild().map_err(|_| refusal("it changes while it is being created"))?;
        tables.set_field(Field::Magic, MAGIC);
        Ok(segment)
    }
}

/// Whether `file` is in a state through which [`SegmentFile::create`] passes: empty, all zeros, or with
/// a header that lacks its magic.
fn is_unfinished(file: &File) -> io::Result<bool> {
    let (header, len) = (Header::read(file)?, file.metadata()?.len());
    if (header.magic, header.version) == (0, VERSION) {
        return Ok([0, len].contains(&header.size));
    }
    let mut start = vec![1; BLANK_BYTES];
    file.read_at(&mut start, 0)?;
    Ok(len == 0 || start.iter().all(|byte| *byte == 0))
}

/// The most whole pages of the file's mount that fit in `max_bytes`, in bytes.
fn size_within(file: &File, max_bytes: u64) -> io::Result<u64> {
    let page = (fstatfs(file)?.f_bsize as u64).max(1);
    Some(max_bytes / page * page)
        .filter(|size| *size > 0)
        .ok_or_else(|| refusal(format!("max_bytes is less than a page of its mount, {page} bytes")))
}

fn allocate(file: &File, size: u64) -> io::Result<()> {
    let (mount, needed) = (fstatfs(file)?, size.saturating_sub(file.metadata()?.blocks() * 512));
    let free = mount.f_bavail.saturating_mul(mount.f_bsize as u64);
    let too_small = |has: String| {
        refusal(format!(
            "it needs {size} bytes, and its mount {has}. Lower max_bytes, or enlarge the mount, as with Docker's --shm-size"
        ))
    };
    // A mount without a limit of its own has no blocks.
    if mount.f_blocks > 0 && free < needed {
        return Err(too_small(format!("has {free} free")));
    }
    for start in (0..size).step_by(ALLOCATION_STEP as usize) {
        let len = ALLOCATION_STEP.min(size - start);
        match retry_on_intr(|| fallocate(file, FallocateFlags::KEEP_SIZE, start, len)) {
            Err(Errno::NOSPC | Errno::NOMEM) => {
                return Err(too_small("cannot supply them".to_owned()));
            }
            result => result?,
        }
    }
    Ok(())
}

fn refusal(text: impl Into<String>) -> io::Error {
    io::Error::other(text.into())
}
