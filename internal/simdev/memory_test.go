package simdev

import (
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/verbs"
)

const writable = verbs.LocalWrite | verbs.RemoteWrite

func TestLocalBufferMustLieInItsRegion(t *testing.T) {
	for name, c := range map[string]struct {
		spoil func(*rig, *verbs.Send)
		want  string
	}{
		"a remote key":    {func(r *rig, s *verbs.Send) { s.LKey = r.a.buf.RKey() }, "bad lkey"},
		"a byte before":   {func(_ *rig, s *verbs.Send) { s.Addr-- }, "out of the bounds"},
		"a byte after":    {func(_ *rig, s *verbs.Send) { s.Addr++ }, "out of the bounds"},
		"a closed region": {func(r *rig, _ *verbs.Send) { r.close(r.a.buf.Region) }, "bad lkey"},
		"another domain's": {func(r *rig, s *verbs.Send) {
			other, err := *r.a, error(nil)
			other.dev, err = other.Open(other.name)
			r.own(other.dev, err)
			other.buf = other.register(verbs.LocalWrite)
			*s = other.send(1)
		}, "bad lkey"},
	} {
		t.Run(name, func(t *testing.T) {
			runConnected(t, MLX5(), func(r *rig) {
				r.b.receive(1)
				s := r.a.send(bufferSize)
				c.spoil(r, &s)
				r.a.post(s)
				r.violated(c.want)
				r.a.polls(verbs.LocalProtectionError)
				r.b.polls()
			})
		})
	}
}

func TestReceiveNeedsLocalWrite(t *testing.T) {
	runConnected(t, MLX5(), func(r *rig) {
		r.b.buf = r.b.register(0)
		r.b.receive(1)
		r.violated("rights")
		r.a.post(r.a.send(1))
		r.a.polls(verbs.RemoteOperationError)
		r.b.polls(verbs.LocalProtectionError)
	})
}

func TestWriteNeedsTheKeyTheBoundsAndTheRight(t *testing.T) {
	for name, spoil := range map[string]func(*rig, buffer, *verbs.Send){
		"a local key":     func(_ *rig, to buffer, s *verbs.Send) { s.RKey = to.LKey() },
		"a byte before":   func(_ *rig, _ buffer, s *verbs.Send) { s.RemoteAddr-- },
		"a byte after":    func(_ *rig, _ buffer, s *verbs.Send) { s.RemoteAddr++ },
		"no remote write": func(r *rig, _ buffer, s *verbs.Send) { s.RemoteAddr, s.RKey = r.b.buf.addr, r.b.buf.RKey() },
		"no remote read":  func(_ *rig, _ buffer, s *verbs.Send) { s.Op = verbs.OpRead },
		"a stale key": func(r *rig, to buffer, _ *verbs.Send) {
			r.close(to.Region)
			r.own(r.b.dev.Register(to.bytes, writable))
		},
	} {
		t.Run(name, func(t *testing.T) {
			runConnected(t, MLX5(), func(r *rig) {
				to := r.b.register(writable)
				s := r.a.write(to.addr, to.RKey(), bufferSize)
				r.a.buf.bytes[1] = 1
				r.a.post(s)
				r.a.buf.bytes[1] = 2
				spoil(r, to, &s)
				r.a.post(s)
				r.a.polls(verbs.Success, verbs.RemoteAccessError)
				r.b.event(verbs.EventQPAccessError, qpTag)
				assert.Equal(r, []byte{0, 1, 0}, to.bytes[:3])
				assert.Zero(r, r.b.buf.bytes[1])
			})
		})
	}
}

func TestOnIWARPAReadNeedsRemoteWriteAtHome(t *testing.T) {
	eachRC(t, func(r *rig, p Profile) {
		from := r.b.register(verbs.RemoteRead)
		copy(from.bytes, "read")
		read := func(into buffer) {
			r.a.post(verbs.Send{Op: verbs.OpRead, Flags: verbs.Signalled, Len: 4,
				Addr: into.addr, LKey: into.LKey(), RemoteAddr: from.addr, RKey: from.RKey()})
		}
		into := r.a.register(writable)
		read(into)
		read(r.a.buf)
		assert.Equal(r, "read", string(into.bytes[:4]))
		if p.IWARP {
			r.violated("rights")
			r.a.polls(verbs.Success, verbs.LocalProtectionError)
		} else {
			r.a.polls(verbs.Success, verbs.Success)
		}
	})
}

func (e *end) bind(over buffer) (verbs.Window, uint32) {
	w, err := e.dev.NewWindow()
	e.r.own(w, err)
	key, err := e.qp.Bind(0, w, over.Region, over.bytes, verbs.RemoteWrite)
	require.NoError(e.r, err)
	return w, key
}

func TestWindowServesOneQueuePairUntilClosed(t *testing.T) {
	runConnected(t, MLX5(), func(r *rig) {
		to := r.b.register(verbs.LocalWrite | verbs.WindowBind)
		w, key := r.b.bind(to)
		write := r.a.write(to.addr, key, 1)

		other := r.a.another()
		r.connect(other, r.b.another())
		other.post(write)
		other.polls(verbs.RemoteAccessError)
		r.a.post(write)
		r.a.polls(verbs.Success)

		assert.Equal(r, syscall.EINVAL, to.Close())
		assert.Equal(r, syscall.EBUSY, r.b.qp.Close())
		r.violated("under a bound window", "under a bound window")
		r.close(w)
		r.a.post(write)
		r.a.polls(verbs.RemoteAccessError)
	})
}

func TestBindNeedsItsRightAndAFreeWindow(t *testing.T) {
	runConnected(t, MLX5(), func(r *rig) {
		r.a.bind(r.a.buf)
		r.a.polls(verbs.WindowBindError)

		to := r.b.register(verbs.LocalWrite | verbs.WindowBind)
		w, _ := r.b.bind(to)
		_, err := r.b.qp.Bind(0, w, to.Region, to.bytes, verbs.RemoteWrite)
		require.NoError(r, err)
		r.b.polls(verbs.WindowBindError)
		r.violated("without the rights", "already bound")
	})
	run(t, QedrRoCE(), func(r *rig) {
		_, err := r.a.dev.NewWindow()
		assert.Equal(r, syscall.EOPNOTSUPP, err)
	})
}

func TestLockLimitCountsWholePagesEachTime(t *testing.T) {
	run(t, QedrRoCE(), func(r *rig) {
		page := os.Getpagesize()
		mem := make([]byte, 16*page) // large enough to start on a page
		before := r.a.Memory().Pinned
		r.a.PinElsewhere(100)
		r.a.SetLockLimit(before + 100 + 4*int64(page))
		for range 2 {
			r.own(r.a.dev.Register(mem[page-1:page+1], 0))
		}
		assert.Equal(r, r.a.Memory().LockLimit, r.a.Memory().Pinned)
		_, err := r.a.dev.Register(mem[:1], 0)
		assert.Equal(r, syscall.ENOMEM, err)

		// Rings count too, and this device hides why it refuses them.
		_, err = r.a.dev.NewCQ(1, 0)
		assert.Equal(r, syscall.EINVAL, err)
		_, err = r.a.dev.NewQP(r.a.cq, verbs.QPCaps{SendDepth: 1}, 0)
		assert.Equal(r, syscall.EFAULT, err)

		r.a.SetLockLimit(0)
		_, err = r.a.dev.Register(mem, 0)
		assert.Equal(r, syscall.EPERM, err)
	})
}

func TestKeyTableFills(t *testing.T) {
	p := QIB()
	p.MaxKeys = 2
	run(t, p, func(r *rig) {
		last := r.a.register(0)
		_, err := r.a.dev.Register(last.bytes, 0)
		require.Equal(r, syscall.ENOMEM, err)
		r.close(last.Region)
		r.a.register(0)
	})
}

func TestMisuseOfObjectsIsAViolation(t *testing.T) {
	runConnected(t, MLX5(), func(r *rig) {
		_, err := r.a.dev.Register(r.a.buf.bytes, verbs.RemoteWrite)
		assert.Equal(r, syscall.EINVAL, err)
		assert.Equal(r, syscall.EBUSY, r.a.cq.Close())
		r.violated("not LocalWrite", "before its queue pair")

		r.b.receive(1)
		r.close(r.b.buf.Region)
		r.a.post(r.a.send(1))
		r.b.polls(verbs.LocalProtectionError)
		r.violated("under 1 posted requests")

		r.close(r.a.qp)
		assert.Equal(r, syscall.EBADF, r.a.try())
		assert.Equal(r, syscall.EBADF, r.a.qp.Close())
		r.close(r.a.cm)
		assert.Equal(r, syscall.EBUSY, r.a.dev.Close())
		r.violated("Post after Close", "Close after Close", "1 live ids", "2 live children")
	})
}
