package tether

import (
	"bytes"
	"errors"
	"io"
	"net"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/rdma"
)

// open returns the two ends of a tether, once each has the other's credits.
func open(t *testing.T, profile simdev.Profile) (dialled, accepted *Tether, fabric *simdev.Fabric) {
	fabric = simdev.NewFabric()
	var hosts [2]*rdma.Host
	var sites [2]rdma.LocalSite
	for i := range hosts {
		sim := fabric.NewHost(profile)
		hosts[i] = rdma.NewHost(sim)
		all, err := hosts[i].Sites(rdma.Selector{}, true)
		require.NoError(t, err)
		sites[i] = all[0]
		t.Cleanup(func() {
			hosts[i].Trim()
			assert.Zero(t, sim.Live())
		})
	}
	var ends [2]*Tether
	var identities [2]rdma.Identity
	for i, host := range hosts {
		qp, identity, err := host.QueuePairAt(sites[i], sites[1-i].Site, rdma.Options{})
		require.NoError(t, err)
		ends[i], err = New(qp, i == 0)
		require.NoError(t, err)
		identities[i] = identity
		t.Cleanup(ends[i].Destroy)
	}
	require.NoError(t, errors.Join(ends[0].qp.Join(identities[1]), ends[1].qp.Join(identities[0])))
	opened := make(chan error)
	go func() { opened <- ends[1].Open(t.Context()) }()
	require.NoError(t, ends[0].Open(t.Context()))
	for ends[0].Heard() == 0 {
		require.NoError(t, ends[0].step())
	}
	require.NoError(t, <-opened)
	return ends[0], ends[1], fabric
}

// drain reads until the tether fails.
func drain(end *Tether) (result func() ([]byte, error)) {
	var got bytes.Buffer
	ended := make(chan error, 1)
	go func() {
		_, err := io.Copy(&got, end)
		ended <- err
	}()
	return func() ([]byte, error) {
		end.Stop()
		err := <-ended
		return got.Bytes(), err
	}
}

func TestBytesCrossBothWaysAtOnce(t *testing.T) {
	for _, profile := range []simdev.Profile{simdev.MLX5(), simdev.QIB()} {
		for _, size := range []int{1, frameSize - 1, frameSize, 100_000} {
			synctest.Test(t, func(t *testing.T) {
				a, b, fabric := open(t, profile)
				atA, atB, sent := drain(a), drain(b), make(chan error)
				for seed, end := range []*Tether{a, b} {
					go func() {
						_, err := end.Write(testbed.Bytes(seed, size))
						sent <- errors.Join(err, end.Flush())
					}()
				}
				require.NoError(t, errors.Join(<-sent, <-sent))
				for seed, result := range []func() ([]byte, error){atB, atA} {
					got, err := result()
					assert.ErrorIs(t, err, net.ErrClosed)
					assert.Equal(t, testbed.Bytes(seed, size), got)
				}
				assert.Empty(t, fabric.Violations())
			})
		}
	}
}

func TestStopEndsAWriteThatThePeerDoesNotRead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, _, _ := open(t, simdev.MLX5())
		result, written := drain(a), make(chan int)
		go func() {
			n, _ := a.Write(make([]byte, 10*frameSize))
			written <- n
		}()
		synctest.Wait()
		_, _ = result() // It stops the tether.
		assert.Equal(t, credits*(frameSize-1), <-written)
	})
}

// FuzzFrame has the peer send one frame of any content, when it owes no credit.
func FuzzFrame(f *testing.F) {
	for _, frame := range []string{"", "\x00", "\x01", "\xff", "\x00bytes", "\x01bytes"} {
		f.Add([]byte(frame))
	}
	f.Fuzz(func(t *testing.T, frame []byte) {
		frame = frame[:min(len(frame), frameSize)]
		synctest.Test(t, func(t *testing.T) {
			rogue, end, _ := open(t, simdev.MLX5())
			result := drain(end)
			copy(rogue.floor.Bytes()[slots*frameSize:], frame)
			rogue.send(slots*frameSize, len(frame))
			synctest.Wait()
			got, err := result()
			if len(frame) > 1 && frame[0] == 0 {
				assert.Equal(t, frame[1:], got)
				return
			}
			assert.Empty(t, got)
			assert.ErrorContains(t, err, "credits do not allow")
		})
	})
}
