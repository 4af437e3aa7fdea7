package workers

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func (p *Pool) idlers() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.idle)
}

func TestGoroutinesAreReusedAndThenEnd(t *testing.T) {
	for name, end := range map[string]func(*Pool){"idle": func(*Pool) { time.Sleep(2 * idleFor) }, "closed": (*Pool).Close} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var p Pool
				release := make(chan struct{})
				for range 5 {
					for range 3 {
						p.Go(func() { <-release })
					}
					for range 3 {
						release <- struct{}{}
					}
					synctest.Wait()
					assert.Equal(t, 3, p.idlers())
				}
				end(&p)
				synctest.Wait()
				assert.Zero(t, p.idlers())

				p.Go(func() { <-release })
				p.Close()
				release <- struct{}{} // The bubble fails if any goroutine stays.
			})
		})
	}
}
