package simdev

import (
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/verbs"
)

func TestEachDeviceMakesOneQueuePairAtATime(t *testing.T) {
	run(t, MLX5(), func(r *rig) {
		r.SetLink(Link{CreateQP: time.Millisecond})
		start := time.Now()
		var makers sync.WaitGroup
		for range 50 {
			for _, e := range []*end{r.a, r.b} {
				makers.Go(func() {
					qp, err := e.dev.NewQP(e.cq, verbs.QPCaps{SendDepth: depth, RecvDepth: depth}, qpTag)
					if assert.NoError(r, err) {
						assert.NoError(r, qp.Close())
					}
				})
			}
		}
		makers.Wait()
		assert.Equal(r, 50*time.Millisecond, time.Since(start))
	})
}

func TestLostConnectRequestRaisesNoEvent(t *testing.T) {
	run(t, MLX5(), func(r *rig) {
		addr := r.b.listen(4)
		r.a.LoseConnectRequests(2)
		for range 2 {
			lost := r.a.another()
			lost.resolve(addr)
			require.NoError(r, lost.id.Connect(r.Context(), lost.param()))
		}
		synctest.Wait()
		assert.Zero(r, r.a.cm.(*cm).events.Len())
		assert.Zero(r, r.b.cm.(*cm).events.Len())

		r.connect(r.a, r.b)
	})
}
