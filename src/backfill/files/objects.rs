//! S3, Google Cloud Storage, Azure and HTTP, through `object_store`.

use std::ops::Range;
use std::str::FromStr;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::http::HttpBuilder;
use object_store::path::Path;
use object_store::{
    ClientOptions, Error, GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, RetryConfig,
};

use super::address::{Root, Service};
use super::error::root_cause;
use super::remote::{CONNECT_TIMEOUT, Child, READ_TIMEOUT, Variables};
use super::{File, FileError};

/// A key, and its file if the listing says enough.
type Listed = Result<(String, Option<File>), FileError>;

pub struct ObjectClient {
    root: Root,
    store: Box<dyn ObjectStore>,
}

impl ObjectClient {
    pub fn new(root: &Root, variables: &Variables) -> Result<Self, FileError> {
        let store = connect(root, variables).map_err(|error| {
            FileError::refused(&root.url(""), root_cause(&error), hint(root.service))
        })?;
        let root = root.clone();
        Ok(Self { root, store })
    }

    pub async fn describe(&self, key: &str) -> Result<Option<File>, FileError> {
        match self.store.head(&self.path(key)?).await {
            Ok(meta) if meta.e_tag.is_none() && meta.last_modified.timestamp() == 0 => {
                let cause = "the server gives no ETag or Last-Modified, so a change would not show";
                let hint = "Copy the file to another store";
                Err(FileError::refused(&self.root.url(key), cause, hint))
            }
            Ok(meta) => Ok(Some(self.file(&meta))),
            Err(Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(self.failure(key, &error)),
        }
    }

    pub fn under(&self, base: &str) -> Result<impl Stream<Item = Listed> + Unpin, FileError> {
        let listing = self.store.list(Some(&self.path(base)?));
        Ok(listing.map(move |meta| {
            let meta = meta.map_err(|error| self.failure(base, &error))?;
            let file = meta.e_tag.is_some().then(|| self.file(&meta));
            Ok((meta.location.to_string(), file))
        }))
    }

    pub async fn children(&self, directory: &str) -> Result<Vec<Child>, FileError> {
        let path = self.path(directory)?;
        let listing = self.store.list_with_delimiter(Some(&path)).await;
        let listing = listing.map_err(|error| self.failure(directory, &error))?;
        let entry = |path: &Path, file| Child {
            key: path.to_string(),
            file,
        };
        let directories = listing.common_prefixes.iter().map(|path| entry(path, None));
        let files = listing.objects.iter();
        let files = files.map(|meta| entry(&meta.location, Some(self.file(meta))));
        Ok(directories.chain(files).collect())
    }

    /// Adds to `pieces` as much of the range as arrives.
    pub async fn fetch(
        &self,
        key: &str,
        file: &File,
        range: Range<u64>,
        pieces: &mut Vec<Bytes>,
    ) -> Result<(), FileError> {
        // Some web servers refuse their own tags as a condition. Their files are checked afterwards.
        let is_conditional = self.root.service != Service::Http && file.version.starts_with('"');
        let options = GetOptions::new().with_range(Some(range));
        let options = options.with_if_match(is_conditional.then_some(&file.version));
        let answer = self.store.get_opts(&self.path(key)?, options).await;
        let answer = answer.map_err(|error| self.failure(key, &error))?;
        // Not every server heeds the condition.
        file.confirm(Some(&self.file(&answer.meta)))?;
        let mut body = answer.into_stream();
        while let Some(piece) = body.next().await {
            pieces.push(piece.map_err(|error| self.failure(key, &error))?);
        }
        Ok(())
    }

    fn path(&self, key: &str) -> Result<Path, FileError> {
        Path::parse(key)
            .map_err(|error| FileError::refused(&self.root.url(key), error, "Rename it"))
    }

    fn file(&self, meta: &ObjectMeta) -> File {
        let version = match meta.e_tag.as_deref() {
            Some(weak) if weak.starts_with("W/") => weak.to_owned(),
            // Azure lists a tag without the quotes that it has in a header.
            Some(tag) => format!("\"{}\"", tag.trim_matches('"')),
            None => meta.last_modified.timestamp().to_string(),
        };
        File {
            url: self.root.url(meta.location.as_ref()),
            size: meta.size,
            version,
        }
    }

    /// The body of a refusal may repeat the request's token, so only its code is quoted.
    fn failure(&self, key: &str, error: &Error) -> FileError {
        let (url, text) = (self.root.url(key), error.to_string());
        let refused = |cause: String| FileError::refused(&url, cause, hint(self.root.service));
        match error {
            Error::NotFound { .. } => return FileError::gone(&url),
            Error::InvalidPath { source } => {
                return FileError::refused(&url, source, "Rename that object");
            }
            Error::NotSupported { .. } => {
                let cause = "the server does not send ranges of a file";
                return FileError::refused(&url, cause, "Copy the file to another store");
            }
            _ => {}
        }
        // The type that holds the status is private to `object_store`.
        let Some(status) = between(&text, "status code: ", ":") else {
            let cause = root_cause(error);
            return if cause.contains("configured region") {
                refused("the bucket is in another region".into())
            } else if self.asks_for_credentials(&text) {
                refused(format!("no credentials are set or handed out ({cause})"))
            } else {
                FileError::unreachable(&url, cause)
            };
        };
        let code = between(&text, "<Code>", "</Code>").map(|code| format!(" ({code})"));
        let cause = format!("the store answers {status}{}", code.unwrap_or_default());
        match status.get(..3).and_then(|number| number.parse().ok()) {
            Some(412 | 416) => FileError::changed(&url, "it has been replaced"),
            Some(408 | 429 | 500 | 502..) => FileError::unreachable(&url, cause),
            _ => refused(cause),
        }
    }

    /// Whether the request that failed went to a cloud's metadata service.
    fn asks_for_credentials(&self, failure: &str) -> bool {
        let paths = [
            "/latest/api/token",
            "/computeMetadata/",
            "/metadata/identity/",
        ];
        self.root.service != Service::Http && paths.iter().any(|path| failure.contains(path))
    }
}

fn between<'a>(text: &'a str, before: &str, after: &str) -> Option<&'a str> {
    Some(text.split_once(before)?.1.split_once(after)?.0)
}

fn hint(service: Service) -> &'static str {
    match service {
        Service::S3 => {
            "Check the bucket, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and \
             AWS_ENDPOINT_URL, and allow s3:ListBucket and s3:GetObject"
        }
        Service::Google => "Check the bucket and GOOGLE_APPLICATION_CREDENTIALS",
        Service::Azure => "Check the container, AZURE_STORAGE_ACCOUNT_NAME and its key or token",
        Service::Http | Service::WebHdfs => {
            "Check the URL. The server must ask for no password, and speak WebDAV to list files"
        }
    }
}

fn connect(root: &Root, variables: &Variables) -> Result<Box<dyn ObjectStore>, Error> {
    let url = root.url("");
    let prefixes: &[&str] = match root.service {
        Service::S3 => &["AWS_"],
        Service::Google => &["GOOGLE_"],
        Service::Azure => &["AZURE_", "IDENTITY_ENDPOINT"],
        Service::Http | Service::WebHdfs => &[],
    };
    let is_own = |name: &str| prefixes.iter().any(|prefix| name.starts_with(prefix));
    let mut own = variables.clone();
    own.retain(|name, value| is_own(name) && !value.is_empty());
    let is_plain = |url: &String| url.starts_with("http://");
    // Google's endpoint may stand in a file of credentials.
    let allows_plain = root.service == Service::Google || own.values().chain([&url]).any(is_plain);
    let client = ClientOptions::new()
        .with_allow_http(allows_plain)
        .with_timeout_disabled()
        .with_connect_timeout(CONNECT_TIMEOUT)
        .with_read_timeout(READ_TIMEOUT);
    // This carries a long listing over a brief failure. Reads have retries of their own.
    let retry = RetryConfig {
        max_retries: 2,
        retry_timeout: Duration::from_secs(10),
        ..RetryConfig::default()
    };
    // The builders share these methods, but no trait.
    macro_rules! build {
        ($builder:ident) => {{
            let builder = $builder::new().with_url(url).with_retry(retry);
            let builder = builder.with_client_options(client);
            Box::new(configured(builder, &own, $builder::with_config).build()?)
        }};
    }
    Ok(match root.service {
        Service::S3 => build!(AmazonS3Builder),
        Service::Google => build!(GoogleCloudStorageBuilder),
        Service::Azure => build!(MicrosoftAzureBuilder),
        Service::Http | Service::WebHdfs => build!(HttpBuilder),
    })
}

fn configured<Builder, Key: FromStr>(
    mut builder: Builder,
    variables: &Variables,
    set: impl Fn(Builder, Key, String) -> Builder,
) -> Builder {
    for (name, value) in variables {
        if let Ok(key) = name.to_ascii_lowercase().parse() {
            builder = set(builder, key, value.clone());
        }
    }
    builder
}
