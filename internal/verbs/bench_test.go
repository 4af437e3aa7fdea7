//go:build linux && cgo

package verbs

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/testbed"
)

const (
	messageSize = 64
	signalEvery = 16
	recvID      = 1
)

// A player exchanges inline messages, reposting a receive with each send.
type player struct {
	*end
	recv    [1]Recv
	next    [1]Send
	message [messageSize]byte
	out     [8]Completion
	sent    int
}

func newPlayer(e *end) *player {
	p := &player{end: e}
	p.recv[0] = e.buf.recv(recvID, 0, messageSize)
	p.next[0] = Send{Op: OpSend, Len: messageSize}
	e.postRecv(p.recv[0])
	return p
}

func (p *player) serve() error {
	p.next[0].Flags = Inline
	if p.sent++; p.sent%signalEvery == 0 {
		p.next[0].Flags |= Signalled
	}
	return p.qp.Post(p.recv[:], p.next[:], p.message[:])
}

func (p *player) await() error {
	for arrived := false; !arrived; {
		n, err := p.cq.Wait(p.out[:])
		if err != nil {
			return err
		}
		if n == 0 {
			return errors.New("interrupted")
		}
		for _, c := range p.out[:n] {
			if c.Status != Success {
				return fmt.Errorf("completion status %d", c.Status)
			}
			arrived = arrived || c.ID == recvID
		}
	}
	return nil
}

func (p *player) roundTrip() error {
	if err := p.serve(); err != nil {
		return err
	}
	return p.await()
}

func (p *player) echo(rounds int) error {
	for range rounds {
		if err := p.await(); err != nil {
			return err
		}
		if err := p.serve(); err != nil {
			return err
		}
	}
	return nil
}

// echoEnv makes BenchmarkPingPong the echoing process: "DEVICE ADDRESS ROUNDS".
const echoEnv = "VERBLINE_TEST_ECHO"

// BenchmarkPingPong bounces 64 bytes between two processes, each parked in Wait.
func BenchmarkPingPong(b *testing.B) {
	if job := os.Getenv(echoEnv); job != "" {
		echoProcess(b, job)
		return
	}
	for _, name := range testbed.Devices(b) {
		b.Run(name, func(b *testing.B) {
			e := newRig(b, name).newEnd(testCaps, 0)
			listener := e.listen()
			peer := exec.Command(os.Args[0], "-test.run=^$", "-test.bench=^BenchmarkPingPong$", "-test.benchtime=1x")
			peer.Env = append(os.Environ(), fmt.Sprintf("%s=%s %s %d", echoEnv, name, listener.LocalAddr(), b.N))
			hold, err := peer.StdinPipe()
			require.NoError(b, err)
			require.NoError(b, peer.Start())
			defer func() {
				require.NoError(b, hold.Close())
				require.NoError(b, peer.Wait())
			}()

			e.request(listener)
			e.move(StateInit, StateRTR, StateRTS)
			p := newPlayer(e)
			require.NoError(b, e.id.Accept(e.param("welcome")))
			e.expect(CMEstablished, e.id)
			_, err = hold.Write([]byte{0})
			require.NoError(b, err)
			require.NoError(b, p.await())

			b.ReportAllocs()
			b.ResetTimer()
			for range b.N {
				if err := p.roundTrip(); err != nil {
					b.Fatal(err)
				}
			}
			b.StopTimer()
			b.ReportMetric(float64(b.Elapsed())/float64(2*b.N), "ns/message")
		})
	}
}

func echoProcess(b *testing.B, job string) {
	var (
		name, addr string
		rounds     int
	)
	_, err := fmt.Sscan(job, &name, &addr, &rounds)
	require.NoError(b, err)
	e := newRig(b, name).newEnd(testCaps, 0)
	e.dial(netip.MustParseAddrPort(addr))
	e.finishDial()
	p := newPlayer(e)

	// On iWARP the dialler sends first, once the listener is established.
	_, err = os.Stdin.Read(make([]byte, 1))
	require.NoError(b, err)
	require.NoError(b, p.serve())
	require.NoError(b, p.echo(rounds))
	_, _ = io.Copy(io.Discard, os.Stdin) // stay until the last echo has arrived
}

// BenchmarkIdleQueues makes a CQ and a QP an iteration, and reports what a pair
// holds. Run it with -benchtime=1000x.
func BenchmarkIdleQueues(b *testing.B) {
	usage := func() (resident, heap float64) {
		runtime.GC()
		var stats runtime.MemStats
		runtime.ReadMemStats(&stats)
		kib, err := strconv.Atoi(field(readText(os.DirFS("/"), "proc/self/status"), "VmRSS:"))
		require.NoError(b, err)
		return float64(kib << 10), float64(stats.HeapAlloc)
	}
	for _, name := range testbed.Devices(b) {
		b.Run(name, func(b *testing.B) {
			r := newRig(b, name)
			cqs, qps := make([]CQ, b.N), make([]QP, b.N)
			resident, heap := usage()
			b.ResetTimer()
			for i := range b.N {
				var err error
				cqs[i], err = r.dev.NewCQ(testDepth, 0)
				require.NoError(b, err)
				qps[i], err = r.dev.NewQP(cqs[i], testCaps, 0)
				require.NoError(b, err)
			}
			b.StopTimer()
			residentAfter, heapAfter := usage()
			b.ReportMetric((residentAfter-resident)/float64(b.N), "resident-B/op")
			b.ReportMetric((heapAfter-heap)/float64(b.N), "heap-B/op")
			for i := range b.N {
				require.NoError(b, qps[i].Close())
				require.NoError(b, cqs[i].Close())
			}
		})
	}
}
