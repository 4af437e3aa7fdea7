package rdma

import (
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/simdev"
)

func TestLongRegistrationHoldsUpOnlyThoseWhoNeedIt(t *testing.T) {
	onMLX5(t, func(r *rig) {
		e := r.mustLone()
		memory, err := r.client.Map(8 * mib)
		require.NoError(r, err)
		defer memory.Close()
		r.fabric.SetLink(simdev.Link{RegisterPerByte: 100})
		began, registrations := time.Now(), r.clientSim.Count("Register")
		var pinners sync.WaitGroup
		for range 5 {
			pinners.Go(func() {
				pin, err := e.Pin(memory)
				if assert.NoError(r, err) {
					pin.Release()
				}
			})
		}
		synctest.Wait()
		r.mustLone().borrow(Floor)
		assert.Less(r, time.Since(began), 10*time.Millisecond)
		pinners.Wait()
		assert.Equal(r, registrations+2, r.clientSim.Count("Register"), "one for the memory, and one for the floor")
	})
}
