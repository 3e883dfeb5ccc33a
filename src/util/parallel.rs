//! Data parallelism for pure functions.

use std::sync::Mutex;

/// From this many inputs on, a second thread saves more time than it takes to start.
const MIN_PARALLEL_INPUTS: usize = 256;

/// Returns `convert` of each input, in order. A second thread converts half of a long list.
pub fn map_in_parallel<T: Send, U: Send>(mut inputs: Vec<T>, convert: impl Fn(T) -> U + Sync) -> Vec<U> {
    if inputs.len() < MIN_PARALLEL_INPUTS {
        return inputs.into_iter().map(convert).collect();
    }
    let mut outputs = Vec::with_capacity(inputs.len());
    // Login nodes limit a user's threads, so the spawn may fail. The mutex then leaves these inputs to this thread.
    let second_half = Mutex::new(inputs.split_off(inputs.len() / 2));
    let convert_second_half = || {
        let inputs = std::mem::take(&mut *second_half.lock().unwrap_or_else(|error| error.into_inner()));
        inputs.into_iter().map(&convert).collect::<Vec<_>>()
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, convert_second_half);
        outputs.extend(inputs.into_iter().map(&convert));
        outputs.extend(match thread {
            Ok(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            Err(_) => convert_second_half(),
        });
    });
    outputs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outputs_keep_the_order_of_the_inputs() {
        for length in [0, 3, 1001] {
            assert!(map_in_parallel((0..length).collect(), |index| index + 1).into_iter().eq(1..=length));
        }
    }
}
