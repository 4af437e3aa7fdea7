package simdev

import (
	"slices"
	"time"
)

// A Link says how long things take. With the zero Link a request is delivered
// inside Post, with no goroutine and, once the queues have grown, no allocation.
//
// Otherwise each queue pair's requests arrive in order, their source is read on
// arrival unless they are inline, and they complete one Latency after that.
type Link struct {
	Latency       time.Duration // Latency is the time one way.
	Jitter        time.Duration // Each request takes up to this much longer.
	BitsPerSecond int64         // Each device sends payload at this rate. Zero is unlimited.

	RegisterBase      time.Duration // Each Register call takes this long.
	RegisterPerByte   float64       // Each byte adds this many nanoseconds to it.
	DeregisterPerByte float64       // Closing a region takes this many nanoseconds for each byte.
	QuickBytes        int           // Neither cost for each byte applies to a region of up to this many.

	// Each NewQP call takes this long. As in a card's firmware, a device makes one
	// queue pair at a time, in the order of the calls.
	CreateQP time.Duration
}

// SetLink applies to whatever is posted from now on.
func (f *Fabric) SetLink(l Link) {
	f.mu.Lock()
	defer f.unlock()
	f.link = l
	f.paced = l.takesTime() || slices.ContainsFunc(f.adapters, func(a *adapter) bool { return a.timing().takesTime() })
}

func (l Link) takesTime() bool { return l.Latency > 0 || l.Jitter > 0 || l.BitsPerSecond > 0 }

// An instant is a reading of the fabric's clock. Zero is always in the past, so
// work that is due at once needs no reading.
type instant = time.Duration

func (f *Fabric) now() instant {
	if f.origin.IsZero() {
		f.origin = time.Now()
	}
	return time.Since(f.origin) + 1
}

// arrival queues size bytes behind what the adapter is already sending, and
// says when the last of them reaches the other end.
func (f *Fabric) arrival(from *adapter, size uint32, now instant) instant {
	link := from.timing()
	if size > 0 && link.BitsPerSecond > 0 {
		wire := float64(size) * 8 * float64(time.Second) / float64(link.BitsPerSecond)
		from.idleAt = max(from.idleAt, now) + time.Duration(wire)
		now = from.idleAt
	}
	if link.Jitter > 0 {
		now += time.Duration(f.jitter.Int64N(int64(link.Jitter)))
	}
	return now + link.Latency
}

func (f *Fabric) registerTime(size int) time.Duration {
	f.mu.Lock()
	defer f.unlock()
	return f.link.RegisterBase + f.link.regionTime(size, f.link.RegisterPerByte)
}

func (f *Fabric) deregisterTime(r *region) time.Duration {
	f.mu.Lock()
	defer f.unlock()
	return f.link.regionTime(len(r.mem), f.link.DeregisterPerByte)
}

func (l *Link) regionTime(size int, perByte float64) time.Duration {
	if size <= l.QuickBytes {
		return 0
	}
	return time.Duration(perByte * float64(size))
}

// createTime queues one NewQP call behind those that a's firmware already has, and
// says how long it will take in all.
func (f *Fabric) createTime(a *adapter) time.Duration {
	f.mu.Lock()
	defer f.unlock()
	if f.link.CreateQP == 0 {
		return 0
	}
	now := f.now()
	a.firmwareIdleAt = max(a.firmwareIdleAt, now) + f.link.CreateQP
	return a.firmwareIdleAt - now
}

// A message is connection management on its way to another host.
type message struct {
	from, to *adapter
	due      instant
	arrive   func()
}

// transmit runs arrive once the path has carried it to i's peer, and never before the
// current call is done with its own state.
func (i *id) transmit(arrive func()) {
	f := i.f
	m := message{from: i.a, to: f.byAddr[i.remote.Addr()], arrive: arrive}
	if latency := i.a.timing().Latency; latency > 0 {
		m.due = f.now() + latency
		time.AfterFunc(latency, func() {
			f.mu.Lock()
			defer f.unlock()
		})
	}
	f.control = append(f.control, m)
}

// nextMessage returns the index of the oldest message that can arrive, or -1. None
// overtakes another between the same two adapters.
func (f *Fabric) nextMessage() int {
	var held [][2]*adapter
	for i, m := range f.control {
		switch way := [2]*adapter{m.from, m.to}; {
		case m.from.pathTo(m.to) != pathOpen || slices.Contains(held, way):
		case m.due != 0 && m.due > f.now():
			held = append(held, way)
		default:
			return i
		}
	}
	return -1
}

// unlock ends every call. It first delivers the control messages that are due.
func (f *Fabric) unlock() {
	for len(f.control) > 0 && f.path == pathOpen {
		i := f.nextMessage()
		if i < 0 {
			break
		}
		arrive := f.control[i].arrive
		f.control = slices.Delete(f.control, i, i+1)
		arrive()
	}
	f.mu.Unlock()
}
