//! Whether the approvals and the config of this moment still allow the run.

use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use openchia_broker::settings::Settings;
use openchia_protocol::{Digest, evidence::Event, manifest::Authority};

use crate::{
    approval::{self, Standing},
    config::Config,
    home::Home,
    lock,
    package::{Admitted, Stamp},
    store::journal::Journal,
};

pub struct Permit {
    authority: Authority,
    /// The package whose approvals the authority rests on.
    approved: Option<Digest>,
    current: Mutex<Current>,
}

/// What was last read, and found to allow the run.
struct Current {
    config: Config,
    approvals: Option<Stamp>,
    until: Option<Timestamp>,
}

impl Permit {
    pub fn new(config: &Config, admitted: &Admitted) -> Self {
        Self {
            authority: admitted.authority(admitted.package.manifest.authority()),
            approved: admitted.approvals.first().map(|approval| approval.package),
            current: Mutex::new(Current { config: config.clone(), approvals: None, until: None }),
        }
    }

    /// The program reads the error, so it quotes nothing of the config.
    pub fn settings(&self, home: &Home, journal: &Journal) -> Result<Arc<Settings>, String> {
        let broken = |_| "config.yaml has changed and has an error: `openchia doctor` shows it".to_owned();
        let mut current = lock(&self.current);
        if !current.config.is_current(home).map_err(broken)? {
            let config = Config::load(home).map_err(broken)?;
            journal
                .record(None, Event::Reconfigured(config.record(&self.authority)))
                .map_err(|error| error.to_string())?;
            *current = Current { config, approvals: None, until: None };
        }
        if let Some(package) = self.approved {
            let revoked = || "the package's approval has been revoked, has expired or no longer counts".to_owned();
            let stamp = Stamp::of_path(&approval::file(home, package)).ok().flatten().ok_or_else(revoked)?;
            if current.approvals != Some(stamp) || current.until.is_some_and(|until| until <= Timestamp::now()) {
                let standing =
                    Standing::of(home, &current.config, package).ok().filter(Standing::is_met).ok_or_else(revoked)?;
                (current.approvals, current.until) =
                    (Some(stamp), standing.valid.iter().filter_map(|it| it.expires).min());
            }
        }
        Ok(current.config.broker.clone())
    }
}
