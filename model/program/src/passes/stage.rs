//! Cuts one stage's share out of a program.

use std::ops::Range;

use super::draft::{draft_passes, through_last_cache};
use super::forecast::with_forecasts;
use crate::steps::{HandOver, Input, InputSource};
use crate::{PassKind, Program, StageProgram};

impl Program {
    /// The stage that has these layers. The one with the last main layer has the head and any draft layer too.
    pub fn stage(&self, layers: Range<usize>) -> StageProgram {
        let (mut tables, is_last) = (self.tables.clone(), layers.end >= self.main_layers());
        let mut main = vec![Input { source: InputSource::Residual, out: self.residual }.into()];
        main.extend((layers.start..layers.end.min(self.main_layers())).flat_map(|layer| self.layer(layer)));
        if is_last {
            main.extend(self.head());
        } else {
            main.push(HandOver { input: self.residual }.into());
        }

        let forecasting = with_forecasts(&main, &mut tables);
        let drafts = is_last && self.has_draft();
        let storing = (is_last && !drafts).then(|| through_last_cache(&main).to_vec());
        let mut passes = vec![(PassKind::Main, main)];
        passes.extend(forecasting.map(|steps| (PassKind::Forecasting, steps)));
        passes.extend(storing.map(|steps| (PassKind::KvOnly, steps)));
        if drafts {
            passes.extend(draft_passes(&self.draft, self.residual, &mut tables));
        }
        StageProgram { tables, passes, carried: drafts.then_some(self.residual) }
    }
}
