package rig

import (
	"fmt"
	"net"
	"runtime"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

func TestMain(m *testing.M) { Main(m) }

// A failureSpy keeps a failure from the test that it wraps.
type failureSpy struct {
	testing.TB
	failure string
}

func (s *failureSpy) Errorf(format string, args ...any) { s.failure += fmt.Sprintf(format, args...) }
func (s *failureSpy) FailNow()                          { runtime.Goexit() }

// failureOf returns what the rig complains of during f.
func failureOf(r *Rig, f func()) string {
	spy := &failureSpy{TB: r.TB}
	r.TB = spy
	defer func() { r.TB = spy.TB }()
	var running sync.WaitGroup
	running.Go(f)
	running.Wait()
	return spy.failure
}

func TestRigFailsOnTheWrongTransport(t *testing.T) {
	for name, connect := range map[string]func(*MessageRig){
		"streams":                func(r *MessageRig) { r.Rig.Pair() },
		"messages":               func(r *MessageRig) { r.Pair() },
		"messages over a socket": func(r *MessageRig) { _, _, _ = r.PairOver(testbed.TCPPair(r)) },
	} {
		t.Run(name, func(t *testing.T) {
			mlx5 := Devices(simdev.MLX5())
			failure := func(serverHas []simdev.Profile, want Carrier) string {
				r := NewMessageRig(SimulateHosts(t, mlx5, serverHas, conn.Config{}, conn.Config{}).Expecting(want), false)
				return failureOf(r.Rig, func() { connect(r) })
			}
			assert.Empty(t, failure(mlx5, RDMA))
			assert.Empty(t, failure(nil, TCP))
			assert.Contains(t, failure(nil, RDMA), "the client is on TCP")
			assert.Contains(t, failure(mlx5, TCP), "the client is on RDMA")
		})
	}
}

func TestRigChecksBothEndsOfWhatAMediumMakes(t *testing.T) {
	r := Simulate(t, simdev.MLX5(), Strict)
	onRDMA, _ := r.Pair()
	onTCP, _ := RawTCP(t, conn.Config{}).Pair()
	r.NewStreams = func() (client, server net.Conn) { return onRDMA, onTCP }
	assert.Contains(t, failureOf(r, func() { r.Pair() }), "the server is on TCP")
}

func TestBubbleOfMessagesFailsOverTCP(t *testing.T) {
	InBubble(t, simdev.MLX5(), conn.Config{}, func(b *Bubble) {
		RemoveServerDevice(b)
		r := b.Messages()
		assert.Contains(b, failureOf(r.Rig, func() { r.Pair() }), "the client is on TCP")
	})
}
