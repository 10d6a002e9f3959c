//! `kvrelay store`.

use std::collections::BTreeMap;
use std::io::stdout;
use std::time::{Duration, SystemTime};

use clap::builder::NonEmptyStringValueParser;
use clap::{ArgGroup, Subcommand};
use indicatif::{HumanBytes, HumanCount, ProgressIterator};
use kvrelay::{Result, error};
use kvrelay_store::{Condition, Inventory, Label, ObjectInfo, Obstacle, Tenant};
use serde::Serialize;

use crate::{Exit, progress_bar, show};

/// A store that does not answer one call within this has hung.
const STORE_TIMEOUT: Duration = Duration::from_secs(600);
const OBJECTS_PER_CALL: usize = 1000;
/// Beside `--salt` or `--model`, these flags would seem to apply to that tenant or model alone.
const OF_EVERY_TENANT: [&str; 3] = ["damaged", "older_than", "max_bytes"];

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Action,
    /// Prints the result as JSON.
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Action {
    /// Lists the objects, with their sizes and ages, and their sums by model and by tenant.
    Ls {
        /// The url of a StoreConnector.
        url: String,
    },
    /// Reads every object and checks its checksums. The exit status is 1 if one is damaged, or if
    /// something else stands in the place of an object or of its folder.
    Verify {
        /// The url of a StoreConnector.
        url: String,
    },
    /// Deletes objects. Engines may use the store meanwhile.
    Prune(Prune),
}

#[derive(clap::Args)]
#[command(group(ArgGroup::new("what").required(true).multiple(true)))]
struct Prune {
    /// The url of a StoreConnector.
    url: String,
    /// Deletes objects whose checksums fail, and whatever stands in the place of an object or of
    /// its folder.
    #[arg(long, group = "what")]
    damaged: bool,
    /// Deletes objects older than this, as in 90s, 30m, 12h or 7d.
    #[arg(long, group = "what", value_name = "AGE", value_parser = parse_age)]
    older_than: Option<Duration>,
    /// Deletes the oldest objects, until the rest take at most this, as in 500e9.
    #[arg(long, group = "what", value_name = "BYTES", value_parser = parse_bytes)]
    max_bytes: Option<u64>,
    /// Deletes the objects that were saved under this cache salt. With --model, only that model's.
    #[arg(long, group = "what", conflicts_with_all = OF_EVERY_TENANT, value_parser = NonEmptyStringValueParser::new())]
    salt: Option<String>,
    /// Deletes the objects of this model, as `kvrelay store ls` names it.
    #[arg(long, group = "what", conflicts_with_all = OF_EVERY_TENANT, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    model: Option<String>,
    /// Says what would go, and deletes nothing.
    #[arg(long)]
    dry_run: bool,
}

impl Prune {
    fn erases(&self) -> bool {
        self.salt.is_some() || self.model.is_some()
    }

    fn matches(&self, label: &Label) -> bool {
        self.salt.as_deref().is_none_or(|salt| label.tenant() == Some(Tenant::of_salt(salt)))
            && self.model.as_deref().is_none_or(|model| label.is_of_model(model))
    }
}

#[derive(Clone, Copy, Default, Serialize)]
struct Sum {
    count: u64,
    bytes: u64,
}

impl Sum {
    fn add(&mut self, object: &ObjectInfo) {
        self.count += 1;
        self.bytes += object.size;
    }
}

impl std::fmt::Display for Sum {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} objects, {}", HumanCount(self.count), HumanBytes(self.bytes))
    }
}

#[derive(Default, Serialize)]
struct Listed {
    #[serde(flatten)]
    all: Sum,
    by_model: BTreeMap<String, Sum>,
    /// By the hash of the salt, or `none` for requests without one.
    by_tenant: BTreeMap<String, Sum>,
    /// The objects without a label, which are in neither of those.
    unattributed: Sum,
    objects: Vec<ListedObject>,
}

#[derive(Serialize)]
struct ListedObject {
    name: String,
    bytes: u64,
    age_seconds: Option<u64>,
}

#[derive(Default, Serialize)]
struct Verified {
    sound: u64,
    newer: u64,
    damaged: Vec<String>,
    /// A sentence for each file or folder that blocks an object's path. A blocked object is also in
    /// `damaged`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    obstacles: Vec<String>,
}

#[derive(Serialize)]
struct Pruned {
    deleted: usize,
    bytes_deleted: u64,
    bytes_left: u64,
    dry_run: bool,
    /// With a salt or a model: the objects that stay because they have no label.
    #[serde(skip_serializing_if = "Option::is_none")]
    unattributed: Option<Sum>,
}

pub(crate) fn store(Args { action, json }: Args) -> Result<Exit> {
    let (Action::Ls { url } | Action::Verify { url } | Action::Prune(Prune { url, .. })) = &action;
    let store = Store::open(url, json)?;
    let objects = store.wait(store.inventory.objects())?;
    match action {
        Action::Ls { .. } => {
            show(stdout(), &list(&objects, store.labels(&objects)?), json, print_listed)?
        }
        Action::Prune(wanted) => {
            show(stdout(), &store.prune(objects, &wanted)?, json, print_pruned)?
        }
        Action::Verify { .. } => {
            let verified = store.verify(&objects)?;
            show(stdout(), &verified, json, print_verified)?;
            if !verified.damaged.is_empty() || !verified.obstacles.is_empty() {
                return Ok(Exit::FaultFound);
            }
        }
    }
    Ok(Exit::Success)
}

struct Store {
    inventory: Inventory,
    runtime: tokio::runtime::Runtime,
    quiet: bool,
}

impl Store {
    fn open(url: &str, quiet: bool) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime
            .map_err(|cause| error!(Unavailable, "cannot start a runtime").with_source(cause))?;
        Ok(Self { inventory: Inventory::open(url)?, runtime, quiet })
    }

    fn wait<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let answer =
            self.runtime.block_on(async { tokio::time::timeout(STORE_TIMEOUT, call).await });
        answer.map_err(|_| error!(TimedOut, "the store has not answered for {STORE_TIMEOUT:?}"))?
    }

    fn conditions(&self, objects: &[ObjectInfo]) -> Result<Vec<Condition>> {
        let objects =
            objects.iter().progress_with(progress_bar(objects.len() as u64, "objects", self.quiet));
        objects.map(|object| self.wait(self.inventory.check(object.name))).collect()
    }

    fn labels(&self, objects: &[ObjectInfo]) -> Result<Vec<Option<Label>>> {
        let (bar, mut labels) =
            (progress_bar(objects.len() as u64, "objects", self.quiet), Vec::new());
        for objects in objects.chunks(OBJECTS_PER_CALL) {
            labels.extend(self.wait(self.inventory.labels(objects))?);
            bar.inc(objects.len() as u64);
        }
        bar.finish_and_clear();
        Ok(labels)
    }

    fn verify(&self, objects: &[ObjectInfo]) -> Result<Verified> {
        let mut verified = Verified::default();
        for (object, condition) in objects.iter().zip(self.conditions(objects)?) {
            match condition {
                Condition::Sound => verified.sound += 1,
                Condition::Newer => verified.newer += 1,
                Condition::Damaged => verified.damaged.push(object.name.to_string()),
                _ => {}
            }
        }
        let obstacles = self.wait(self.inventory.obstacles())?;
        let displaced = obstacles.iter().filter_map(Obstacle::object);
        verified.damaged.extend(displaced.map(|name| name.to_string()));
        verified.obstacles = obstacles.iter().map(Obstacle::to_string).collect();
        Ok(verified)
    }

    fn prune(&self, mut objects: Vec<ObjectInfo>, wanted: &Prune) -> Result<Pruned> {
        if wanted.older_than.is_some() && objects.iter().any(|object| object.written.is_none()) {
            return Err(error!(Config, "--older-than: this store does not know its objects' ages"));
        }
        objects.sort_by_key(|object| std::cmp::Reverse(object.written));
        let conditions = if wanted.damaged { self.conditions(&objects)? } else { Vec::new() };
        let labels = if wanted.erases() { self.labels(&objects)? } else { Vec::new() };
        let (mut to_delete, mut bytes_deleted, mut bytes_left, mut is_full) =
            (Vec::new(), 0, 0, false);
        let mut unattributed = Sum::default();
        for (place, object) in objects.iter().enumerate() {
            let label = labels.get(place).and_then(Option::as_ref);
            let is_erased = label.is_some_and(|label| wanted.matches(label));
            let unwanted = is_erased
                || conditions.get(place) == Some(&Condition::Damaged)
                || wanted.older_than.is_some_and(|most| age(object) > Some(most));
            is_full |=
                !unwanted && wanted.max_bytes.is_some_and(|most| bytes_left + object.size > most);
            // A label shows that the object is ours, whatever its format.
            if is_erased
                || ((unwanted || is_full) && self.wait(self.inventory.may_delete(object.name))?)
            {
                to_delete.push(object.name);
                bytes_deleted += object.size;
            } else {
                bytes_left += object.size;
                if label.is_none() {
                    unattributed.add(object);
                }
            }
        }
        for names in to_delete.chunks(OBJECTS_PER_CALL).filter(|_| !wanted.dry_run) {
            self.wait(self.inventory.delete(names))?;
        }
        let obstacles =
            if wanted.damaged { self.wait(self.inventory.obstacles())? } else { Vec::new() };
        let deleted = to_delete.len() + obstacles.len();
        for obstacle in obstacles.into_iter().filter(|_| !wanted.dry_run) {
            self.wait(self.inventory.clear(obstacle))?;
        }
        let unattributed = wanted.erases().then_some(unattributed);
        Ok(Pruned { deleted, bytes_deleted, bytes_left, dry_run: wanted.dry_run, unattributed })
    }
}

fn age(object: &ObjectInfo) -> Option<Duration> {
    Some(SystemTime::now().duration_since(object.written?).unwrap_or_default())
}

fn list(objects: &[ObjectInfo], labels: Vec<Option<Label>>) -> Listed {
    let mut listed = Listed::default();
    for (object, label) in objects.iter().zip(labels) {
        listed.all.add(object);
        listed.objects.push(ListedObject {
            name: object.name.to_string(),
            bytes: object.size,
            age_seconds: age(object).map(|age| age.as_secs()),
        });
        let Some(label) = label else {
            listed.unattributed.add(object);
            continue;
        };
        let tenant = label.tenant().map_or("none".to_owned(), |tenant| tenant.to_string());
        listed.by_model.entry(label.model().to_owned()).or_default().add(object);
        listed.by_tenant.entry(tenant).or_default().add(object);
    }
    listed
}

fn print_listed(listed: &Listed) -> String {
    let line = |ListedObject { name, bytes, age_seconds }: &ListedObject| {
        let age = age_seconds.map(|seconds| format!("{seconds:>10} s")).unwrap_or_default();
        format!("{name}{bytes:>14}{age}\n")
    };
    let models =
        listed.by_model.iter().map(|(name, sum)| format!("model {}: {sum}\n", name.escape_debug()));
    let tenants = listed.by_tenant.iter().map(|(digest, sum)| format!("tenant {digest}: {sum}\n"));
    let rest = (listed.unattributed.count > 0)
        .then(|| format!("without a label: {}\n", listed.unattributed));
    let lines: String =
        listed.objects.iter().map(line).chain(models).chain(tenants).chain(rest).collect();
    format!("{lines}{}", listed.all)
}

fn print_verified(Verified { sound, newer, damaged, obstacles }: &Verified) -> String {
    let lines = damaged.iter().map(|name| format!("{name} is damaged\n"));
    let lines: String = lines.chain(obstacles.iter().map(|line| format!("{line}\n"))).collect();
    format!("{lines}{sound} sound, {} damaged, {newer} of a newer format", damaged.len())
}

fn print_pruned(pruned: &Pruned) -> String {
    let verb = if pruned.dry_run { "would delete" } else { "deleted" };
    let (deleted, left) = (HumanBytes(pruned.bytes_deleted), HumanBytes(pruned.bytes_left));
    let rest = pruned.unattributed.filter(|sum| sum.count > 0).map(|sum| {
        format!(
            "\ncannot attribute {sum} without a label, such as an earlier release writes. They stay"
        )
    });
    let rest = rest.unwrap_or_default();
    format!(
        "{verb} {} objects of {deleted}, which leaves {left}{rest}",
        HumanCount(pruned.deleted as u64)
    )
}

fn parse_age(text: &str) -> Result<Duration, &'static str> {
    let units = [('s', 1.0), ('m', 60.0), ('h', 3600.0), ('d', 86_400.0)];
    let seconds = |(unit, seconds): (char, f64)| {
        Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * seconds)
    };
    let age = units
        .into_iter()
        .find_map(seconds)
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    age.ok_or("give a number and one of s, m, h and d, as in 12h")
}

fn parse_bytes(text: &str) -> Result<u64, &'static str> {
    let bytes = text.parse().ok().filter(|bytes: &f64| *bytes >= 0.0 && bytes.fract() == 0.0);
    bytes.map(|bytes| bytes as u64).ok_or("give a whole number of bytes, as in 500e9")
}
