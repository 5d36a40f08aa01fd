//! Charges a metered query for the bytes that it reads from local files.
//!
//! The local object store reads on threads that it gets from tokio and not from DataFusion, so no
//! metering scope covers them. For a Parquet scan, those bytes are most of its memory.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use datafusion::execution::object_store::ObjectStoreRegistry;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::object_store::path::Path;
use datafusion::object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, RenameOptions, Result,
};
use futures::stream::BoxStream;
use memctx::{Account, Limit, Reservation};
use url::Url;

/// The same runtime, with a local store that charges the account of the task that reads from it.
pub(super) fn charging_reads(runtime: &RuntimeEnv) -> RuntimeEnv {
    let inner = Arc::clone(&runtime.object_store_registry);
    RuntimeEnv { object_store_registry: Arc::new(Registry { inner }), ..runtime.clone() }
}

#[derive(Debug)]
struct Registry {
    inner: Arc<dyn ObjectStoreRegistry>,
}

impl ObjectStoreRegistry for Registry {
    fn register_store(
        &self,
        url: &Url,
        store: Arc<dyn ObjectStore>,
    ) -> Option<Arc<dyn ObjectStore>> {
        self.inner.register_store(url, store)
    }

    fn deregister_store(&self, url: &Url) -> datafusion::error::Result<Arc<dyn ObjectStore>> {
        self.inner.deregister_store(url)
    }

    fn get_store(&self, url: &Url) -> datafusion::error::Result<Arc<dyn ObjectStore>> {
        let inner = self.inner.get_store(url)?;
        Ok(match url.scheme() {
            "file" => Arc::new(Store { inner }),
            _ => inner,
        })
    }
}

#[derive(Debug)]
struct Store {
    inner: Arc<dyn ObjectStore>,
}

/// Bytes that stay charged until the last slice of them is dropped.
struct Charged {
    bytes: Bytes,
    _charge: Reservation,
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}

/// Only `get_ranges` is charged. It reads a Parquet file's columns, and the other reads are small.
#[async_trait]
impl ObjectStore for Store {
    async fn get_ranges(&self, path: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let ranges = self.inner.get_ranges(path, ranges).await?;
        let Some(query) = Account::current() else { return Ok(ranges) };
        let account = query.child("file reads", Limit::NONE);
        let charged = |bytes: Bytes| {
            let mut charge = account.reservation();
            charge.force_grow(bytes.len());
            Bytes::from_owner(Charged { bytes, _charge: charge })
        };
        Ok(ranges.into_iter().map(charged).collect())
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.inner.get_opts(path, options).await
    }

    async fn put_opts(
        &self,
        path: &Path,
        data: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        self.inner.put_opts(path, data, options).await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.inner.put_multipart_opts(path, options).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        self.inner.delete_stream(paths)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.inner.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.inner.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.inner.copy_opts(from, to, options).await
    }

    async fn rename_opts(&self, from: &Path, to: &Path, options: RenameOptions) -> Result<()> {
        self.inner.rename_opts(from, to, options).await
    }
}
