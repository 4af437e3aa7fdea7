package simdev

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/verbline/verbline/internal/verbs"
)

func TestQueuePairResendsByItsOwnTimeoutAndCount(t *testing.T) {
	const interval = ackUnit << ackTimeout
	for stall, want := range map[time.Duration]struct {
		status verbs.Status
		after  time.Duration
	}{
		interval / 2:   {verbs.Success, interval},
		6*interval - 1: {verbs.Success, 6 * interval},
		6*interval + 1: {verbs.RetryExceeded, 7 * interval},
	} {
		runConnected(t, MLX5(), func(r *rig) {
			r.Cut()
			time.AfterFunc(stall, r.Repair)
			r.b.receive(1)
			began := time.Now()
			r.a.post(r.a.send(1))
			assert.Equal(r, want.status, r.a.wait().Status)
			assert.Equal(r, want.after, time.Since(began))
		})
	}
}
