package rdma

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/verbs"
)

// A deafDriver's connection manager reports only connection requests, as if the other
// events were still in its queue.
type deafDriver struct{ verbs.Driver }

type deafCM struct{ verbs.CM }

func (d deafDriver) OpenCM() (verbs.CM, error) {
	cm, err := d.Driver.OpenCM()
	return deafCM{cm}, err
}

func (c deafCM) NextEvent() (verbs.CMEvent, error) {
	for {
		event, err := c.CM.NextEvent()
		if err != nil || event.Type == verbs.CMConnectRequest {
			return event, err
		}
	}
}

func TestWithdrawnRequestIsNotBlamedOnTheDevice(t *testing.T) {
	for _, deaf := range []bool{false, true} {
		eachProfile(t, func(r *rig) {
			if deaf {
				r.server = NewHost(deafDriver{r.serverSim})
			}
			withdrawRequests(r, synctest.Wait)
		})
	}
}

func TestDeviceWithdrawnRequestIsNotBlamedOnTheDevice(t *testing.T) {
	eachDevice(t, func(r *rig) {
		ports, err := r.client.Ports(r.opts.Selector)
		require.NoError(r, err)
		if ports[0].IWARP {
			abandonRequests(r)
			return
		}
		driver, err := verbs.System()
		require.NoError(r, err)
		r.server = NewHost(deafDriver{driver})
		withdrawRequests(r, func() { time.Sleep(200 * time.Millisecond) })
	})
}

// withdrawRequests has a dialler give up before the listener makes its queue pair, and
// another before it accepts. settle lets the news reach the listener's host.
func withdrawRequests(r *rig, settle func()) {
	l, requests := r.listen()
	to := r.endpoints(l)[0]
	for _, early := range []bool{true, false} {
		client, err := r.own(r.client.Resolve(r.ctx, to.Addr, r.opts))
		require.NoError(r, err)
		require.NoError(r, client.request(r.ctx, client.connParam(1, 1)))
		request := await(r, requests)
		if early {
			client.close()
			settle()
		}
		server, err := r.own(request.QueuePair())
		if err == nil {
			client.close()
			settle()
			err = server.Accept(r.ctx, to.MTU)
		}
		assert.ErrorIs(r, err, ErrRejected)
		assert.ErrorContains(r, err, "withdrew")
	}
}

// abandonRequests has diallers give up on a listener that does not answer. On iWARP they
// cannot withdraw, and must neither wait for the kernel's time-out nor hold others up.
func abandonRequests(r *rig) {
	l, requests := r.listen()
	to := r.endpoints(l)[0]
	var abandoned []*QueuePair
	for range 10 {
		client, err := r.own(r.client.Resolve(r.ctx, to.Addr, r.opts))
		require.NoError(r, err)
		require.NoError(r, client.request(r.ctx, client.connParam(1, 1)))
		abandoned = append(abandoned, client.QueuePair)
		client.close()
	}
	client, server := r.connect()
	for _, q := range abandoned {
		assert.NotNil(r, q.stuck(), "its request is still unanswered")
	}
	client.close()
	server.close()

	for i := range abandoned {
		request := await(r, requests)
		if i%2 == 0 {
			request.Reject()
		} else if late, err := r.own(request.QueuePair()); assert.NoError(r, err) {
			_ = late.Accept(r.ctx, to.MTU) // It may succeed before the dialler's host hangs up.
			late.close()
		}
	}
	require.Eventually(r, func() bool {
		r.client.Trim()
		r.client.mu.Lock()
		defer r.client.mu.Unlock()
		return len(r.client.devices) == 0 && r.client.cm == nil
	}, patience, 20*time.Millisecond)
}
