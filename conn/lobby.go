package conn

import (
	"container/list"
	"context"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// The process's lobbies share one part in lobbyShare of its descriptors.
	lobbyShare = 8

	// A connection on RDMA holds its socket and a completion channel.
	rdmaDescriptors = 2

	// However high the limit on descriptors, a lobby takes no new client while it has
	// this many handshakes under way, or this many connections that wait for Accept.
	maxUnfinished = 4096
	maxWaiting    = 1024

	// A client that was told to leave has this long to do so, before the next is told.
	leaveWithin = 50 * time.Millisecond
)

// lobbies counts the process's open lobbies, and the descriptors that they hold.
var lobbies struct{ open, descriptors atomic.Int64 }

// A lobby bounds the clients that a listener has taken from the kernel, and that
// Accept has not yet returned.
type lobby struct {
	changed signal // It is raised when there may be room, or a way to make some.

	mu          sync.Mutex
	unfinished  int // This many handshakes are under way.
	waiting     int // This many connections wait for Accept.
	descriptors int

	// idlers holds, for each kind, the funcs that make such clients leave, oldest first.
	idlers [idlerKinds]list.List
}

// An idler is a kind of client that gives up its seat when another needs it. The
// first kind goes first.
type idler int

const (
	withoutHello idler = iota
	withoutVerdict
	idlerKinds
)

func openLobby() *lobby {
	lobbies.open.Add(1)
	return &lobby{changed: newSignal()}
}

func (l *lobby) close() { lobbies.open.Add(-1) }

func (l *lobby) isEmpty() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.descriptors == 0
}

// enter waits for a seat, for a client that may come to hold so many descriptors. It
// returns nil if ctx ends first. Only one goroutine may call it.
func (l *lobby) enter(ctx context.Context, descriptors int) *seat {
	s := &seat{lobby: l, descriptors: descriptors, takenAt: time.Now()}
	var nextEviction time.Time
	for ctx.Err() == nil {
		if l.take(descriptors) {
			return s
		}
		pause := time.Until(nextEviction)
		if pause <= 0 {
			evicted := l.evict()
			if evicted {
				pause, nextEviction = leaveWithin, time.Now().Add(leaveWithin)
			}
		}
		l.changed.await(ctx, pause)
	}
	return nil
}

func (l *lobby) take(descriptors int) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.hasRoom(descriptors) {
		return false
	}
	l.unfinished++
	l.descriptors += descriptors
	lobbies.descriptors.Add(int64(descriptors))
	return true
}

func (l *lobby) hasRoom(descriptors int) bool {
	switch {
	case l.descriptors == 0:
		return true
	case l.unfinished >= maxUnfinished || l.waiting >= maxWaiting:
		return false
	}
	// Each lobby is sure of half its even part, so that a listener whose clients
	// nobody accepts cannot starve the others.
	share := descriptorLimit() / lobbyShare
	return lobbies.descriptors.Load()+int64(descriptors) <= share ||
		int64(l.descriptors+descriptors) <= share/(2*lobbies.open.Load())
}

// isCrowded reports whether handshakes take up half the lobby.
func (l *lobby) isCrowded() bool {
	l.mu.Lock()
	unfinished := l.unfinished
	l.mu.Unlock()
	return unfinished > 1 && int64(unfinished) > min(maxUnfinished, descriptorLimit()/lobbyShare/rdmaDescriptors)/2
}

// evict tells one idler to leave, and reports whether it did. While a connection
// waits for Accept it does not, since the next call of that makes room.
func (l *lobby) evict() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.waiting > 0 {
		return false
	}
	for kind := range l.idlers {
		if oldest := l.idlers[kind].Front(); oldest != nil {
			l.idlers[kind].Remove(oldest).(func())()
			return true
		}
	}
	return false
}

// A seat is one client's place in a lobby.
type seat struct {
	lobby       *lobby
	descriptors int
	takenAt     time.Time // It is when the socket was taken from the kernel.
	finished    bool
}

type seatKey struct{}

func withSeat(ctx context.Context, s *seat) context.Context {
	return context.WithValue(ctx, seatKey{}, s)
}

// seatOf returns the seat of a handshake. One that no listener began gets a lobby of
// its own.
func seatOf(ctx context.Context) *seat {
	if s, ok := ctx.Value(seatKey{}).(*seat); ok {
		return s
	}
	return &seat{lobby: new(lobby), takenAt: time.Now()}
}

// idle lets the lobby call evict, which must not block, if it needs the seat. It does
// not do so once stop has returned.
func (s *seat) idle(kind idler, evict func()) (stop func()) {
	l := s.lobby
	l.mu.Lock()
	defer l.mu.Unlock()
	entry := l.idlers[kind].PushBack(evict)
	l.changed.raise()
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.idlers[kind].Remove(entry)
	}
}

// idleAfter is idle, from some time on.
func (s *seat) idleAfter(delay time.Duration, kind idler, evict func()) (stop func()) {
	began := make(chan func(), 1)
	timer := time.AfterFunc(delay, func() { began <- s.idle(kind, evict) })
	return func() {
		inTime := timer.Stop()
		if !inTime {
			(<-began)()
		}
	}
}

// finishHandshake notes that the client now waits for Accept.
func (s *seat) finishHandshake() {
	l := s.lobby
	l.mu.Lock()
	defer l.mu.Unlock()
	s.finished = true
	l.unfinished--
	l.waiting++
	l.changed.raise()
}

func (s *seat) leave() {
	l := s.lobby
	l.mu.Lock()
	defer l.mu.Unlock()
	if s.finished {
		l.waiting--
	} else {
		l.unfinished--
	}
	l.descriptors -= s.descriptors
	lobbies.descriptors.Add(-int64(s.descriptors))
	l.changed.raise()
}
