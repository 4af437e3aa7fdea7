package handshake

import (
	"context"
	"time"
)

// A Trace lets the doctor steer a dial that package conn makes, and see what it found.
// The dial must be strict, so that its handshake has ended when it returns.
type Trace struct {
	Choice Choice

	// The handshake sets the rest.
	Rails []Rail        // Rails is [Outcome.Rails].
	Proof time.Duration // Proof is how long the last proof took.
}

type traceKey struct{}

// WithTrace returns a context whose dial follows and fills in t.
func WithTrace(ctx context.Context, t *Trace) context.Context {
	return context.WithValue(ctx, traceKey{}, t)
}

// followTrace applies the context's Trace, if it has one, and returns what fills it in.
func (d *dialAttempt) followTrace(ctx context.Context) (fill func()) {
	t, traced := ctx.Value(traceKey{}).(*Trace)
	if !traced {
		return func() {}
	}
	d.Choice = t.Choice
	return func() { t.Rails, t.Proof = d.rails, d.proofTook }
}

// prove is the dialler's part of the proof.
func (d *dialAttempt) prove(ctx context.Context) error {
	began := time.Now()
	err := d.link.Prove(ctx, true)
	d.proofTook = time.Since(began)
	return err
}
