// Package workers runs short jobs on goroutines that have just finished another.
//
// A new goroutine has a small stack, which the runtime copies each time that it doubles.
// On the way into a system call or JSON, that costs more than the job itself.
package workers

import (
	"sync"
	"time"
)

// idleFor is the longest that a goroutine waits for another job.
const idleFor = 50 * time.Millisecond

// A Pool holds the idle goroutines. The zero value is ready to use, and a nil one keeps none.
type Pool struct {
	mu     sync.Mutex
	idle   []chan func()
	expiry *time.Timer // It is nil unless it is going to fire.
	closed bool
}

// Go runs job concurrently, as a go statement does. It never waits.
func (p *Pool) Go(job func()) {
	if p == nil {
		go job()
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.idle) == 0 {
		go p.work(job)
		return
	}
	newest := len(p.idle) - 1
	p.idle[newest] <- job
	p.idle = p.idle[:newest]
}

func (p *Pool) work(job func()) {
	jobs := make(chan func(), 1)
	for job != nil {
		job()
		job = p.await(jobs)
	}
}

// await returns the next job, or nil if the goroutine should end.
func (p *Pool) await(jobs chan func()) func() {
	p.mu.Lock()
	if p.closed {
		p.mu.Unlock()
		return nil
	}
	p.idle = append(p.idle, jobs)
	if p.expiry == nil {
		p.expiry = time.AfterFunc(idleFor, p.dismiss)
	}
	p.mu.Unlock()
	return <-jobs
}

func (p *Pool) dismiss() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, jobs := range p.idle {
		close(jobs)
	}
	p.idle, p.expiry = nil, nil
}

// Close ends the idle goroutines, and has the others end with their jobs. Go still works.
func (p *Pool) Close() {
	p.mu.Lock()
	p.closed = true
	p.mu.Unlock()
	p.dismiss()
}
