package handshake

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"

	"github.com/verbline/verbline/internal/simdev"
)

// An endsAtLook is a context that is cancelled just after it has been looked at so many times.
type endsAtLook struct {
	context.Context
	cancel context.CancelFunc
	looks  atomic.Int32
}

func (c *endsAtLook) Err() error {
	err := c.Context.Err()
	if c.looks.Add(-1) == 0 {
		c.cancel()
	}
	return err
}

func TestASearchMayBeCancelledAtAnyLook(t *testing.T) {
	for looks := range int32(4) {
		synctest.Test(t, func(t *testing.T) {
			fabric := simdev.NewFabric()
			from, to := newAnchorEnd(t, fabric, true), newAnchorEnd(t, fabric, false)
			ctx := new(endsAtLook)
			ctx.Context, ctx.cancel = context.WithCancel(t.Context())
			ctx.looks.Store(1 + looks)
			s := tetherSearch{Side: from.side, peer: new(soughtPeer), secret: newSecret()}
			made, _ := s.race(ctx, ctx.cancel, []tetherWay{{endpoint: to.contact.Endpoints[0]}, {endpoint: to.contact.Endpoints[0]}})
			assert.Nil(t, made)
		})
	}
}
