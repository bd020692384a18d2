//! Admitting a request, and finishing its response's head.

use bytes::Bytes;
use http::{Method, Request, Response};
use http_body::Body;

use super::body::ResponseBody;
use super::headers::{Headers, UsualFields};
use super::state::{CompiledPolicy, Shared};
use super::ticket::Ticket;
use crate::config::policy::Policy;
use crate::config::request::{RequestHead, RequestView};
use crate::engine::acquisition::Acquisition;
use crate::engine::in_flight::InFlight;
use crate::engine::quota::Quota;
use crate::store::memory::counts::WordDecision;

/// An admitted request, until its response begins.
pub(crate) struct Call {
    /// Taken when it does.
    underway: Option<InFlight>,
    announced: Option<Announced>,
    is_head: bool,
    /// Present if there is anything to settle.
    policy: Option<Policy>,
}

/// What the response's headers will say.
pub(crate) struct Announced {
    headers: Headers,
    quota: Quota,
    usual: Option<&'static UsualFields>,
}

impl Shared {
    /// Passes a request that needs no acquisition.
    #[inline(always)]
    pub(crate) fn pass_plainly<'a>(
        &self,
        active: &'a CompiledPolicy,
        head: &RequestHead<'_>,
    ) -> Option<WordDecision<'a>> {
        if self.always_tickets { None } else { active.policy.pass_plainly(head, &active.gates) }
    }

    /// Ends a acquisition that has passed or is refused, and gives an admitted request its ticket.
    pub(crate) fn admit<B, const GATES: usize>(
        &self,
        active: &CompiledPolicy,
        acquisition: &mut Acquisition<'_, GATES>,
        request: &mut Request<B>,
        with_ticket: bool,
    ) -> Result<Call, Box<Response<Bytes>>> {
        let announced = active.announce(|| acquisition.tightest_quota());
        let head = (&*request).into();
        let subject = RequestView::new(&head, &active.policy);
        let concluded = acquisition.commit(with_ticket, |gate| active.policy.label(&subject, gate));
        let permit = concluded.map_err(|refusal| active.style.answer(refusal, head.headers))?;
        if with_ticket {
            let ticket =
                Ticket::new(&permit, subject.client_ip(), request.extensions_mut().remove());
            request.extensions_mut().insert(ticket);
        }
        let underway = InFlight::start(&self.engine, permit);
        Ok(Call::new(underway, request.method() == Method::HEAD, announced, active))
    }
}

impl CompiledPolicy {
    #[inline(always)]
    pub(crate) fn announce_plainly(&self, decision: &WordDecision<'_>) -> Option<Announced> {
        self.announce(|| Some((Quota::of_bucket(self.gates[0].settings.name, decision), Some(0))))
    }

    #[inline(always)]
    fn announce(
        &self,
        quota: impl FnOnce() -> Option<(Quota, Option<usize>)>,
    ) -> Option<Announced> {
        let headers = Some(self.style.headers).filter(|headers| *headers != Headers::None)?;
        let (quota, rule) = quota()?;
        Some(Announced {
            headers,
            quota,
            usual: rule.map(|rule| self.policy.0.rules[rule].usual_fields),
        })
    }
}

impl Call {
    #[inline(always)]
    pub(crate) fn new(
        underway: InFlight,
        is_head: bool,
        announced: Option<Announced>,
        active: &CompiledPolicy,
    ) -> Self {
        let policy = underway.is_followed().then(|| active.policy.clone());
        Self { underway: Some(underway), announced, is_head, policy }
    }

    pub(crate) fn fail(&mut self) {
        if let Some(mut underway) = self.underway.take() {
            underway.fail();
        }
    }

    /// Works in place: each copy of a response costs a third as much as deciding on its request.
    #[inline(always)]
    pub(crate) fn respond<B: Body>(&mut self, response: &mut Response<ResponseBody<B>>) {
        let Some(underway) = &mut self.underway else { return };
        underway.judge(response, self.policy.as_ref());
        if let Some(Announced { headers, quota, usual }) = &self.announced {
            headers.write(quota, *usual, response.headers_mut());
        }
        // Such a body may never be polled.
        if self.is_head || response.body().has_ended() {
            underway.report(false);
            self.underway = None;
        } else {
            response.body_mut().hold(self.underway.take());
        }
    }
}
