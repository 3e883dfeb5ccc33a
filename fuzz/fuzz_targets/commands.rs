//! The text of a chat command. Its error is sent to the chat, so user text in it must stay between backticks.
#![no_main]

use jobherald::testing::parse_command;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Err(error) = parse_command(text) {
        let reply = error.to_string();
        assert!(reply.matches('`').count() % 2 == 0 && !reply.contains(char::is_control), "{reply:?}");
    }
});
