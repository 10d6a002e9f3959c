//! Finds a model's files, and downloads those that are missing.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};

/// The model that the engine runs unless it is given another.
pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
/// The engine does not need `tokenizer_config.json`, but with it `transformers` can load the same
/// folder.
const FILES: [&str; 4] =
    ["config.json", "tokenizer_config.json", "tokenizer.json", "model.safetensors"];
const SILENCE_LIMIT: Duration = Duration::from_secs(300);

/// The folder of `model`, which is a folder itself or `owner/name` on the Hugging Face hub.
/// Downloads come from `HF_ENDPOINT` if that is set, and stay in the user's cache folder.
pub fn model_folder(model: &str) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        return Ok(model.into());
    }
    ensure!(is_hub_name(model), "`{model}` is neither a folder nor a model's owner/name");
    let cache = env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache")));
    let folder = cache.context("set HOME or XDG_CACHE_HOME")?.join("kvrelay/models").join(model);

    let endpoint = env::var("HF_ENDPOINT").unwrap_or_else(|_| DEFAULT_ENDPOINT.to_owned());
    for file in FILES.into_iter().filter(|file| !folder.join(file).exists()) {
        let url = format!("{}/{model}/resolve/main/{file}", endpoint.trim_end_matches('/'));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(download(&url, &folder, file)).with_context(|| {
            format!("`{model}` is no folder, and its {file} cannot be downloaded")
        })?;
    }
    Ok(folder)
}

fn is_hub_name(model: &str) -> bool {
    let is_word = |word: &str| {
        word.starts_with(|first: char| first.is_ascii_alphanumeric())
            && word.chars().all(|each| each.is_ascii_alphanumeric() || "-_.".contains(each))
    };
    model.split_once('/').is_some_and(|(owner, name)| is_word(owner) && is_word(name))
}

async fn download(url: &str, folder: &Path, file: &str) -> Result<()> {
    // `ring` compiles much faster than rustls's default provider. The call fails only if a provider
    // is installed already.
    #[allow(deprecated)]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let client =
        reqwest::Client::builder().connect_timeout(SILENCE_LIMIT).read_timeout(SILENCE_LIMIT);
    let mut response = client.build()?.get(url).send().await?.error_for_status()?;

    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}")?;
    let bar = response.content_length().map_or_else(ProgressBar::no_length, ProgressBar::new);
    let bar = bar.with_style(style).with_message(file.to_owned());
    // Download to a temporary name, so that an interrupted download is not mistaken for the file.
    fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    let mut partial = tempfile::NamedTempFile::new_in(folder)?;
    while let Some(bytes) = response.chunk().await? {
        partial.write_all(&bytes)?;
        bar.inc(bytes.len() as u64);
    }
    partial.persist(folder.join(file))?;
    bar.finish_and_clear();
    Ok(())
}
