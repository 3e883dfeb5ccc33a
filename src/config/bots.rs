//! The notifiers that also receive commands.

use super::Config;
use crate::model::Text;
use crate::notify::Bot;

impl Config {
    /// Notifiers that share a bot are listed once, under the first name.
    pub fn list_bots(&self) -> Vec<(&Text, Bot)> {
        let mut keys = foldhash::HashSet::default();
        let notifiers = self.rule_set.notifiers.iter();
        let bots = notifiers.filter_map(|(name, entry)| Some((name, entry.notifier.get_bot()?)));
        bots.filter(|(_, bot)| keys.insert(bot.get_key())).collect()
    }
}
