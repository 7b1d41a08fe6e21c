//! What the stores across a network share: listing, retries, and reads that resume.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use futures_util::TryStreamExt;

use super::address::{Root, Service};
use super::glob::Glob;
use super::objects::ObjectClient;
use super::order::Matches;
use super::webhdfs::WebHdfs;
use super::{File, FileError, FileFault};

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The longest silence within an answer. A slow answer may take any time.
pub const READ_TIMEOUT: Duration = Duration::from_secs(30);
const PAUSES_MS: [u64; 3] = [100, 300, 900];
/// This ends a walk through links that lead in a circle.
const MAX_DEPTH: usize = 100;

pub type Variables = BTreeMap<String, String>;

/// A name in a directory, with the file unless it is a directory.
pub struct Child {
    pub key: String,
    pub file: Option<File>,
}

pub struct Remote {
    root: Root,
    client: StoreClient,
}

enum StoreClient {
    ObjectClient(ObjectClient),
    WebHdfs(WebHdfs),
}

impl Remote {
    pub fn new(root: &Root, variables: &Variables) -> Result<Self, FileError> {
        let client = match root.service {
            Service::WebHdfs => StoreClient::WebHdfs(WebHdfs::new(root, variables)?),
            _ => StoreClient::ObjectClient(ObjectClient::new(root, variables)?),
        };
        let root = root.clone();
        Ok(Self { root, client })
    }

    pub async fn describe(&self, key: &str) -> Result<Option<File>, FileError> {
        with_retries(|| async {
            match &self.client {
                StoreClient::ObjectClient(objects) => objects.describe(key).await,
                StoreClient::WebHdfs(hdfs) => hdfs.describe(key).await,
            }
        })
        .await
    }

    async fn check(&self, key: &str, file: &File) -> Result<(), FileError> {
        file.confirm(self.describe(key).await?.as_ref())
    }

    /// All of a range of the listed file, in the pieces that it came in.
    pub async fn fetch(
        &self,
        key: &str,
        file: &File,
        range: Range<u64>,
    ) -> Result<Vec<Bytes>, FileError> {
        let (mut pieces, mut at) = (Vec::new(), range.start);
        let mut pauses = PAUSES_MS.iter();
        while at < range.end {
            let (had, rest) = (pieces.len(), at..range.end);
            let outcome = match &self.client {
                StoreClient::ObjectClient(objects) => {
                    objects.fetch(key, file, rest, &mut pieces).await
                }
                StoreClient::WebHdfs(hdfs) => hdfs.fetch(key, rest, &mut pieces).await,
            };
            let gained: u64 = pieces[had..].iter().map(|piece| piece.len() as u64).sum();
            at += gained;
            let error = match outcome {
                _ if at > range.end => {
                    let cause = "the server sends more than it is asked for";
                    return Err(FileError::unreachable(&file.url, cause));
                }
                _ if at == range.end => break,
                Ok(()) => FileError::unreachable(&file.url, "the answer ends early"),
                Err(error) => error,
            };
            if gained > 0 {
                pauses = PAUSES_MS.iter();
            }
            if let Err(error) = pause_or_fail(error, pauses.next()).await {
                // A file that has shrunk fails in many ways.
                return Err(match self.check_unless_conditional(key, file).await {
                    Err(changed) if changed.fault == FileFault::Changed => changed,
                    _ => error,
                });
            }
        }
        self.check_unless_conditional(key, file).await?;
        Ok(pieces)
    }

    /// An object store answers from one version of an object. Other servers' files may be
    /// written to while they are sent.
    async fn check_unless_conditional(&self, key: &str, file: &File) -> Result<(), FileError> {
        match self.root.service {
            Service::Http | Service::WebHdfs => self.check(key, file).await,
            Service::S3 | Service::Google | Service::Azure => Ok(()),
        }
    }

    pub async fn list(&self, glob: &Glob, matches: &mut Matches) -> Result<(), FileError> {
        let base = glob.base.trim_start_matches('/');
        let is_http = self.root.service == Service::Http;
        let named = if glob.may_name_file() {
            self.describe(base).await?
        } else {
            None
        };
        // An empty object may stand for a directory, and most web servers list nothing.
        let is_settled = named.as_ref().is_some_and(|file| file.size > 0);
        let has_children = match &self.client {
            _ if is_settled || (is_http && glob.may_name_file()) => false,
            StoreClient::ObjectClient(objects) if !is_http => {
                self.scan(objects, base, glob, matches).await?
            }
            _ => self.walk(base, glob, matches).await?,
        };
        match named {
            Some(file) if !has_children => matches.add(file),
            _ => Ok(()),
        }
    }

    /// Goes through every key under the base, and says whether there is any.
    async fn scan(
        &self,
        objects: &ObjectClient,
        base: &str,
        glob: &Glob,
        matches: &mut Matches,
    ) -> Result<bool, FileError> {
        let (mut listing, mut has_any) = (objects.under(base)?, false);
        while let Some((key, file)) = listing.try_next().await? {
            let Some(below) = below(base, &key) else {
                continue;
            };
            has_any = true;
            if !glob.takes(below) {
                continue;
            }
            // The marker of a folder is listed as an empty object, but is not found as one.
            let file = match file.filter(|file| file.size > 0) {
                Some(file) => Some(file),
                None => self.describe(&key).await?,
            };
            file.map_or(Ok(()), |file| matches.add(file))?;
        }
        Ok(has_any)
    }

    /// Goes through the directories that may match, and says whether the base holds anything.
    async fn walk(
        &self,
        base: &str,
        glob: &Glob,
        matches: &mut Matches,
    ) -> Result<bool, FileError> {
        let (mut directories, mut has_any) = (vec![base.to_owned()], false);
        while let Some(directory) = directories.pop() {
            if directory.split('/').count() > MAX_DEPTH {
                let cause = format!("it lies more than {MAX_DEPTH} directories deep");
                let url = self.root.url(&directory);
                return Err(FileError::refused(&url, cause, "Narrow the pattern"));
            }
            for Child { key, file } in self.children(&directory).await? {
                let is_inside = below(&directory, &key).is_some();
                let Some(below) = below(base, &key).filter(|_| is_inside) else {
                    continue;
                };
                has_any = true;
                let file = match file {
                    None if glob.enters(below) => {
                        directories.push(key);
                        continue;
                    }
                    _ if !glob.takes(below) => continue,
                    // WebDAV may list another ETag than it sends with the file.
                    _ if self.root.service == Service::Http => self.describe(&key).await?,
                    file => file,
                };
                file.map_or(Ok(()), |file| matches.add(file))?;
            }
        }
        Ok(has_any)
    }

    async fn children(&self, directory: &str) -> Result<Vec<Child>, FileError> {
        with_retries(|| async {
            match &self.client {
                StoreClient::ObjectClient(objects) => objects.children(directory).await,
                StoreClient::WebHdfs(hdfs) => hdfs.children(directory).await,
            }
        })
        .await
    }
}

/// The rest of a key that lies inside the directory.
fn below<'a>(directory: &str, key: &'a str) -> Option<&'a str> {
    let rest = match directory {
        "" => key,
        _ => key.strip_prefix(directory)?.strip_prefix('/')?,
    };
    (!rest.is_empty()).then_some(rest)
}

async fn with_retries<T, F>(attempt: impl Fn() -> F) -> Result<T, FileError>
where
    F: Future<Output = Result<T, FileError>>,
{
    let mut pauses = PAUSES_MS.iter();
    loop {
        match attempt().await {
            Ok(value) => return Ok(value),
            Err(error) => pause_or_fail(error, pauses.next()).await?,
        }
    }
}

async fn pause_or_fail(error: FileError, pause_ms: Option<&u64>) -> Result<(), FileError> {
    let (FileFault::Unreachable, Some(pause_ms)) = (error.fault, pause_ms) else {
        return Err(error);
    };
    tokio::time::sleep(Duration::from_millis(*pause_ms)).await;
    Ok(())
}
