//! Follows standard input, which has no baseline and no stored position.

use crate::parse::{CaptureReader, ReaderCheckpoint};
use crate::source::{Batch, SourceContext, SourceError, log_skipped_records};
use std::io::Read;
use std::path::Path;
use tokio::sync::mpsc;

pub async fn follow_stdin(context: SourceContext) {
    let (sender, mut chunks) = mpsc::channel(4);
    // A separate thread, because a blocking read would delay the runtime's shutdown.
    std::thread::spawn(move || {
        let mut buffer = vec![0; 256 << 10];
        while let Ok(length @ 1..) = std::io::stdin().read(&mut buffer)
            && sender.blocking_send(buffer[..length].to_vec()).is_ok()
        {}
    });
    let mut reader = CaptureReader::new(ReaderCheckpoint::default(), context.zone.clone());
    let mut items = Vec::new();
    let mut tail = None;
    let mut has_records = false;
    let mut is_open = true;
    loop {
        has_records |= items.len() > log_skipped_records(Path::new("standard input"), &items);
        super::set_pending_snapshot_times(&mut items, context.clock.now());
        let has_only_invalid_input = !is_open && !has_records && reader.checkpoint().offset > 0;
        let poll_result = Some(if has_only_invalid_input { Err(SourceError::NoRecordOnStdin) } else { Ok(()) });
        let batch = Batch { poll_result, ..context.create_batch(std::mem::take(&mut items), false) };
        if context.batches.send(batch).await.is_err() || !is_open {
            return;
        }
        let idle_timeout = tail.as_ref().map(|&(idle_timeout, _)| idle_timeout);
        tokio::select! {
            chunk = chunks.recv() => {
                match &chunk {
                    Some(chunk) => reader.push_bytes(chunk, &mut items),
                    None => reader.finish_stream(&mut items),
                }
                tail = reader.peek_tail();
                is_open = chunk.is_some();
            }
            () = tokio::time::sleep(idle_timeout.unwrap_or_default()), if idle_timeout.is_some() => items.extend(tail.take().map(|(_, item)| item)),
        }
    }
}
